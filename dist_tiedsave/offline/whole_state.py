"""`dist-tiedsave consolidate --with-optimizer` of one of our checkpoints: a copy whose optimizer state is whole."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError, UsageError
from dist_tiedsave.core.options import Options
from dist_tiedsave.foreign.read import read_safetensors, wrong_checksums
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.offline.convert import ConvertReport
from dist_tiedsave.offline.unchanged import unchanged
from dist_tiedsave.pipeline.open.pieces_reader import tensor_set
from dist_tiedsave.pipeline.save.contents import Contents
from dist_tiedsave.pipeline.save.phases import begin_save, commit, plan_files, write_tensors
from dist_tiedsave.pipeline.save.staged_save import begin_staging
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, parse_run_state


def join_stripes(folder: Folder, out: Path, options: Options) -> ConvertReport:
    path, manifest = folder.path, folder.manifest
    assert manifest
    if not any(map(manifest.has_stripes, manifest.sets)):
        raise UsageError(
            f"{path} was saved by dist_tiedsave, and is as portable as it can be: it has no optimizer state in the "
            "ranks' own files. Resume from it, or read it, as it is."
        )
    with unchanged(path) as confirm_unchanged:
        folder.check_sizes()
        if faults := wrong_checksums(folder, list(manifest.sets), folder.other_files(), int):
            raise DamagedError(f"{path}: {faults[0].problem} {faults[0].remedy}")
        contents = Contents(state=parse_run_state(folder))
        for stem in manifest.sets:
            listing = folder.listing(stem)
            whole = tensor_set(stem, read_safetensors(folder, listing))
            contents.sets.append(replace(whole, splittable=len(listing.files) > 1, ties=listing.ties))
        in_sets = {name for record in manifest.sets.values() for name in record.files}
        others = {*manifest.files, *(name for name in disk.files_under(path) if not name.startswith("."))}
        with begin_save("consolidate", out, options, alone=True) as save:
            staged = begin_staging(save)
            for name in others - in_sets - {MANIFEST, *manifest.replaces}:
                if disk.is_file(folder.locate(name)):
                    disk.make_folder((staged.folder / name).parent)
                    disk.copy(folder.locate(name), staged.folder / name)
            written = write_tensors(plan_files(staged, contents))
            confirm_unchanged()
            report = commit(written)
    return ConvertReport(str(path), str(out), report)
