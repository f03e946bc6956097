"""Lets other people's saving code use what lies beside the checkpoint, although it is given the staging folder.

Such code copies or moves `dirname(output_dir)/args.json`, writes a file there, or replaces a folder. So for its time,
the staging folder's parent stands in for the real one. Afterwards, what the code did there is done to the real one.

    in the real parent    in the stand-in                         once the code has
    a file or a link      a link to it                            moved or deleted the link, the same is done to it
    a folder              a folder with a link for each entry     the same, entry by entry
    nothing               nothing                                 written something, that is moved to the real parent
"""

from __future__ import annotations

import string
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.stores import mounts

# A folder with more entries is one link, through which code can read and write, but which rmtree refuses.
_MOST_ENTRIES = 200


class Neighbours:
    def __init__(self, staged: Path, real_parent: Path) -> None:
        """Other numbered checkpoints are left out: code that finds them deletes the oldest, which is ours to do."""
        self._staged, self._real_parent = staged, real_parent
        # What each of our links and folders stands for.
        self._links: dict[Path, Path] = {}
        self._folders: dict[Path, Path] = {}
        family = staged.name.rstrip(string.digits)
        for path in disk.glob(real_parent, "*"):
            is_numbered = family not in ("", staged.name) and path.name.startswith(family)
            is_ours = path.name.lstrip("._").startswith("tiedsave")
            if not (path.name == staged.name or is_numbered or is_ours):
                self._show(path, staged.with_name(path.name))

    def _show(self, real: Path, shown: Path) -> None:
        entries = [] if disk.is_link(real) else disk.glob(real, "*")
        if not 0 < len(entries) <= _MOST_ENTRIES:
            self._link(real, shown)
            return
        disk.make_folder(shown)
        self._folders[shown] = real
        for entry in entries:
            self._link(entry, shown / entry.name)

    def _link(self, real: Path, shown: Path) -> None:
        with mounts.if_supported():
            local.link(shown, to=real)
            self._links[shown] = real

    def settle(self) -> None:
        """Does to the real parent what the code did to the stand-in, in which only the staging folder stays."""
        displaced = set()
        for shown, real in self._links.items():
            if disk.is_link(shown) and local.link_target(shown) == real:
                disk.delete(shown)
            elif disk.lexists(real):
                displaced.add(real)
        if displaced:
            self._move_or_delete(displaced)
        for shown, real in self._folders.items():
            with suppress(OSError):  # something has been written into it in the meantime
                disk.delete_empty_folder(shown if disk.is_folder(shown) else real)
        for path in disk.glob(self._staged.parent, "*"):
            if path != self._staged:
                self._move_out(path, self._real_parent / path.name)

    def _move_or_delete(self, displaced: set[Path]) -> None:
        """These have lost their links. Each takes the place of its link if that was moved, and is deleted if not."""
        for link in list(_links_under(self._staged.parent)):
            if (real := local.link_target(link)) in displaced:
                displaced.remove(real)
                disk.delete(link)
                local.move_tree(real, link)
        for real in displaced:
            local.delete_tree(real)

    def _move_out(self, path: Path, target: Path) -> None:
        if disk.is_link(path):  # such as a `latest` for the folder that the code was given
            leads_to = local.link_target(path)
            if leads_to.is_relative_to(self._staged.parent):
                leads_to = self._real_parent / leads_to.relative_to(self._staged.parent)
            disk.delete(path)
            disk.delete(target)
            local.link(target, to=leads_to)
        elif disk.is_folder(path):
            disk.make_folder(target)
            for name in disk.names_in(path):
                self._move_out(path / name, target / name)
            disk.delete_empty_folder(path)
        else:
            disk.move(path, target)


def _links_under(folder: Path) -> Iterator[Path]:
    for path in disk.glob(folder, "*"):
        if disk.is_link(path):
            yield path
        else:
            yield from _links_under(path)
