"""Lets other people's saving code use what lies beside the checkpoint, although it is given the staging folder.

Such code reads `dirname(output_dir)/args.json`, or writes a file there. So for its time, the staging folder's parent
has a link to each entry of the real parent, and what is new in it afterwards is moved there.
"""

from __future__ import annotations

import string
from pathlib import Path

from dist_tiedsave.storage import disk, local, mounts


def show_neighbours(staged: Path, real_parent: Path) -> None:
    """Other numbered checkpoints are left out: code that finds them deletes the oldest, which is ours to do."""
    family = staged.name.rstrip(string.digits)
    for path in disk.glob(real_parent, "*"):
        is_checkpoint = path.name == staged.name or (family not in ("", staged.name) and path.name.startswith(family))
        if not is_checkpoint and "tiedsave" not in path.name[:9]:
            with mounts.if_supported():
                local.link(staged.with_name(path.name), to=path)


def settle_neighbours(staged: Path, real_parent: Path) -> None:
    """Leaves `staged` alone in its parent."""
    for path in disk.glob(staged.parent, "*"):
        if path != staged:
            _move_out(path, real_parent / path.name, staged.parent, real_parent)


def _move_out(path: Path, target: Path, staged_parent: Path, real_parent: Path) -> None:
    if disk.is_link(path):
        leads_to = local.link_target(path)
        disk.delete(path)
        if leads_to != target:  # the code has made it, such as a `latest` for the folder that it was given
            if leads_to.is_relative_to(staged_parent):
                leads_to = real_parent / leads_to.relative_to(staged_parent)
            disk.delete(target)
            local.link(target, to=leads_to)
    elif disk.is_folder(path):
        disk.make_folder(target)
        for name in disk.names_in(path):
            _move_out(path / name, target / name, staged_parent, real_parent)
        disk.delete_empty_folder(path)
    else:
        disk.move(path, target)
