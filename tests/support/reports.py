"""What the sweeps' generated pages share."""

import importlib.metadata

from tests.support.launchers import ROOT


def table(header, rows):
    if not rows:
        return "None."
    lines = ["| " + " | ".join(str(cell).replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def versions(packages):
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)


def write(name, page):
    path = ROOT / "docs/reports" / f"{name}.md"
    path.parent.mkdir(exist_ok=True)
    path.write_text(page)
    print(f"\nWrote {path.relative_to(ROOT)}")
