"""Values as people read them on a terminal."""

from __future__ import annotations


def printable(line: str) -> str:
    """Escapes control characters, which a terminal would obey. The names in a checkpoint are not trusted."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"
