"""`dist-tiedsave verify`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from dist_tiedsave.core.errors import DamagedError, UnsupportedError
from dist_tiedsave.core.names import index_file
from dist_tiedsave.core.plan import check
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.core.views import chunks, read
from dist_tiedsave.foreign.detect import TITLES, find_sources
from dist_tiedsave.foreign.findings import Finding
from dist_tiedsave.foreign.read import read_safetensors, read_source, wrong_checksums
from dist_tiedsave.foreign.shards import damage, survey
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.format.run_state import TRAINER_STATE
from dist_tiedsave.offline.examine import Examined, examine, read_config
from dist_tiedsave.offline.unchanged import unchanged
from dist_tiedsave.pipeline.progress import progress_bar
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder
from dist_tiedsave.storage.series import check_run_state


@dataclass
class Verdict:
    path: str
    format: str
    checksums: bool = False
    architecture: str | None = None
    findings: list[Finding] = field(default_factory=list)
    ties: list[tuple[str, str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def verify(path: Path) -> Verdict:
    with unchanged(path):
        return _verify(path)


def _verify(path: Path) -> Verdict:
    source, *others = find_sources(path)
    verdict = Verdict(str(path), TITLES[source.kind])
    is_whole_model = source.stem != "adapter_model" and source.path.name != "adapter_model.bin"
    shards = survey(source) if source.kind == "safetensors" else None
    if shards:
        verdict.findings += shards.findings
    if disk.is_folder(path) and (folder := open_folder(path)).manifest:
        verdict.checksums = True
        reported = {finding.subjects[0] for finding in verdict.findings}
        verdict.findings += [finding for finding in _against_manifest(folder) if finding.subjects[0] not in reported]
    if disk.is_folder(path):
        verdict.findings += _bad_run_state(open_folder(path))
    if shards:
        if shards.listing is None:
            return verdict
        checkpoint = read_safetensors(shards.folder, shards.listing)
        if shards.listing.partial or "-of-" in source.file:
            is_whole_model = False
    else:
        checkpoint = read_source(source)
    if checkpoint.absent:
        problem = "Some ranks' optimizer files are missing. The weights are whole, but training cannot resume."
        cause = "The nodes have separate disks, or the save was cut short."
        verdict.findings.append(
            Finding("missing file", tuple(checkpoint.absent), problem, cause, "Copy in every node's files.")
        )

    elsewhere = next((str(other.path) for other in others if other.is_engines), "")
    examined = examine(checkpoint, read_config([source.root]) if is_whole_model else None, elsewhere=elsewhere)
    verdict.architecture = examined.architecture.name if examined.architecture else None
    verdict.findings += examined.findings
    verdict.findings += _bad_values([*(tie[0] for tie in examined.ties), *examined.others], examined)
    verdict.ties, verdict.notes = examined.checked, examined.notes
    return verdict


def _against_manifest(folder: Folder) -> Iterator[Finding]:
    assert folder.manifest
    try:
        folder.check_not_saved_over()
    except DamagedError:
        problem, cause = f"{folder.path} holds two checkpoints.", "Stock code saved over ours."
        yield Finding("stale files", (MANIFEST,), problem, cause, folder.advice())
        return
    sound = []
    for name in folder.manifest.files:
        try:
            folder.check_sizes([name])
            sound.append(name)
        except DamagedError as error:
            yield damage(name, error)
    stems = []
    for stem, record in folder.manifest.sets.items():
        try:
            if set(record.files) - {index_file(stem)} <= set(sound):
                folder.listing(stem)
                stems.append(stem)
        except DamagedError as error:
            yield damage(record.files[0], error)
    total = sum(file.size for name in sound if (file := folder.manifest.files[name]))
    with progress_bar("Checksums", total, None) as progress:
        yield from wrong_checksums(folder, stems, [name for name in folder.other_files() if name in sound], progress)


def _bad_run_state(folder: Folder) -> Iterator[Finding]:
    try:
        check_run_state(folder)
    except DamagedError as error:
        name = TRAINER_STATE if TRAINER_STATE in str(error) else MANIFEST
        yield replace(damage(name, error), kind="training state")


def _bad_values(tensors: list[TensorSpec], examined: Examined) -> Iterator[Finding]:
    bad = []
    with progress_bar("Values", sum(tensor.nbytes for tensor in tensors), None) as progress:
        for tensor in tensors:
            try:
                check(tensor)
            except UnsupportedError as error:
                yield Finding("unreadable", (tensor.name,), str(error), "The saver wrote it so.", "Save it again.")
                continue
            # A mask may hold minus infinity. Only an architecture tells it from a weight.
            is_mask = examined.architecture is not None and tensor.kind == "buffer"
            bad += [tensor.name] if _has_bad_values(tensor, is_mask, progress) else []
    if bad:
        cause = "Training diverged, or a cast to float16 overflowed."
        yield Finding(
            "not finite", tuple(bad), f"{len(bad)} tensors hold NaN or infinity.", cause, "Use an earlier checkpoint."
        )


def _has_bad_values(tensor: TensorSpec, is_mask: bool, progress: Callable[[int], object]) -> bool:
    progress(tensor.nbytes)
    if not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
        return False
    values = (read(tensor, low, high) for low, high in chunks(tensor))
    widened = (value.float() if value.itemsize == 1 else value for value in values)
    return any(torch.isnan(value).any() if is_mask else not torch.isfinite(value).all() for value in widened)
