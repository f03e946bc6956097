"""`dist-tiedsave verify`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from dist_tiedsave.core.errors import DamagedError, UnsupportedError, UsageError, abbreviate
from dist_tiedsave.core.names import DIFFUSION, index_file, stem_of_file
from dist_tiedsave.core.plan import check
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.core.views import chunks, read
from dist_tiedsave.foreign.adapters import adapter_in
from dist_tiedsave.foreign.detect import TITLES, WeightSource, find_sources
from dist_tiedsave.foreign.findings import Finding
from dist_tiedsave.foreign.read import damage_beside_weights, read_safetensors, read_source, wrong_checksums
from dist_tiedsave.foreign.shards import Shards, damage, survey
from dist_tiedsave.foreign.subfolders import all_weights, inside_folder, title_of
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.hosts import is_optimizer_file, progress_files
from dist_tiedsave.offline.examine import Examined, examine, read_config
from dist_tiedsave.offline.submodules import find_prefixes, take
from dist_tiedsave.offline.unchanged import unchanged
from dist_tiedsave.pipeline.progress import progress_bar
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder, open_leniently, parse_run_state
from dist_tiedsave.storage.series import check_run_state

_NO_MAIN_WEIGHTS = "a folder of several sets of weights"
_ABOUT_FILES = ("damaged file", "checksum")


@dataclass
class Verdict:
    path: str
    format: str
    checksums: bool = False
    architecture: str | None = None
    findings: list[Finding] = field(default_factory=list)
    ties: list[tuple[str, str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The weights beside the main ones, each with the class that it was held against, if any.
    also_checked: dict[str, str | None] = field(default_factory=dict)


def verify(path: Path) -> Verdict:
    try:
        source, *others = find_sources(path)
    except (UsageError, UnsupportedError):
        # A pipeline, or a checkpoint whose hooks took every model, has all of its weights in subfolders.
        if not disk.is_folder(path) or next(all_weights(path), None) is None or _has_lost_its_own(path):
            raise
        verdict = Verdict(str(path), _NO_MAIN_WEIGHTS, notes=["Only the weights that are listed here were read."])
        _check_folder(path, verdict)
        _check_other_weights(path, None, "", verdict)
        return verdict

    elsewhere = next((str(other.path) for other in others if other.is_engines), "")
    with unchanged(path):
        verdict = Verdict(str(path), TITLES[source.kind])
        shards = survey(source) if source.kind == "safetensors" else None
        verdict.findings += shards.findings if shards else []
        if disk.is_folder(path):
            _check_folder(path, verdict)
        elif not verdict.findings:
            _check_one_file(path, verdict)
        _check_weights(source, shards, elsewhere, verdict)
        if disk.is_folder(path):
            _check_other_weights(path, source, str(source.path) if source.is_engines else elsewhere, verdict)
    return verdict


def _has_lost_its_own(path: Path) -> bool:
    """Whether a config at the root says that weights belong there, and none are."""
    return disk.is_file(path / "config.json") and not any(map(stem_of_file, disk.names_in(path)))


def _check_folder(path: Path, verdict: Verdict) -> None:
    folder = open_folder(path)
    if folder.manifest:
        verdict.checksums = True
        reported = {finding.subjects[0] for finding in verdict.findings}
        verdict.findings += [finding for finding in _against_manifest(folder) if finding.subjects[0] not in reported]
    verdict.findings += _bad_run_state(folder)
    if not verdict.findings:
        verdict.findings += _bad_optimizer_values(folder)


def _check_one_file(path: Path, verdict: Verdict) -> None:
    """Against the manifest beside it, if that lists it. An index stands for all of its shards."""
    folder = open_leniently(path.parent)
    sets = folder.manifest.sets if folder.manifest else {}
    for stem in (stem for stem, record in sets.items() if path.name in record.files):
        try:
            wrong = wrong_checksums(folder, [stem], [], lambda nbytes: None)
        except DamagedError as error:
            verdict.notes.append(f"Its checksums were not checked. {error}")
            return
        verdict.checksums = True
        verdict.findings += [finding for finding in wrong if path.name in (finding.subjects[0], index_file(stem))]


def _check_weights(
    source: WeightSource, shards: Shards | None, elsewhere: str, verdict: Verdict, *, has_config: bool = True
) -> None:
    is_whole_model = has_config and not source.is_adapter
    if shards:
        if shards.listing is None:
            return
        checkpoint = read_safetensors(shards.folder, shards.listing)
        if shards.listing.partial or "-of-" in source.file:
            is_whole_model = False
    else:
        checkpoint = read_source(source)
        verdict.findings += damage_beside_weights(source, checkpoint)
        is_whole_model = is_whole_model and adapter_in(source, checkpoint) is None
    if checkpoint.absent:
        problem = "Some ranks' optimizer files are missing. The weights are whole, but training cannot resume."
        cause = "The nodes have separate disks, or the save was cut short."
        verdict.findings.append(
            Finding("missing file", tuple(checkpoint.absent), problem, cause, "Copy in every node's files.")
        )

    config = read_config([source.side_folder]) if is_whole_model else None
    examined = examine(checkpoint, config, elsewhere=elsewhere)
    if any(finding.kind == "missing" for finding in examined.findings) and (found := find_prefixes(checkpoint, config)):
        examined = examine(take(checkpoint, found[0]), config, elsewhere=elsewhere)
        verdict.findings.append(_wrapped(found))
    verdict.architecture = examined.architecture.name if examined.architecture else None
    verdict.findings += examined.findings
    verdict.findings += _bad_values([*(tie[0] for tie in examined.ties), *examined.others], examined)
    verdict.ties, verdict.notes = examined.checked, examined.notes


def _wrapped(prefixes: list[str]) -> Finding:
    names = tuple(prefix.rstrip(".") for prefix in prefixes)
    problem = f"The config's model is under {abbreviate(names)}, where its loader will not find it."
    remedy = f"Run `dist-tiedsave consolidate{' --submodule NAME' if len(names) > 1 else ''}`."
    return Finding("prefix", names, problem, "The state dict was taken from a module around the model.", remedy)


def _check_other_weights(root: Path, main: WeightSource | None, elsewhere: str, verdict: Verdict) -> None:
    """A checksum shows only that a hook's files are as it wrote them. It may have written placeholders."""
    outer = open_folder(root)
    if outer.staged:
        return  # its files are not in place yet, which is a finding already
    listed, checked = outer.manifest.files if outer.manifest else {}, {root}
    for source in (source for source in all_weights(root) if source != main):
        folder, title = "/".join(source.root.relative_to(root).parts), title_of(source, root)
        own = Verdict(title, TITLES[source.kind])
        try:
            shards = survey(source) if source.kind == "safetensors" else None
            own.findings += shards.findings if shards else []
            if source.root not in checked and f"{folder}/{MANIFEST}" not in listed:
                _check_folder(source.root, own)
            checked.add(source.root)
            # The config beside it is of the weights that have a usual name, and not of an EMA or a LoRA.
            has_config = source.stem.partition(".")[0] in ("", "model", DIFFUSION)
            _check_weights(source, shards, elsewhere, own, has_config=has_config)
        except DamagedError as error:
            own.findings.append(damage(source.stem or source.path.name, error))
        except UnsupportedError as error:
            verdict.notes.append(f"{title} was not checked: {error}")
            continue
        verdict.also_checked[title] = own.architecture
        reported = {finding.subjects[0] for finding in verdict.findings if finding.kind in _ABOUT_FILES}
        findings = (inside_folder(finding, folder, title) for finding in own.findings)
        verdict.findings += [finding for finding in findings if finding.subjects[0] not in reported]


def _against_manifest(folder: Folder) -> Iterator[Finding]:
    assert folder.manifest
    try:
        folder.check_not_saved_over()
    except DamagedError:
        problem, cause = f"{folder.path} holds two checkpoints.", "Stock code saved over ours."
        yield Finding("stale files", (MANIFEST,), problem, cause, folder.advice())
        return
    intact = []
    for name in folder.manifest.files:
        try:
            folder.check_sizes([name])
            intact.append(name)
        except DamagedError as error:
            yield damage(name, error)
    stems = []
    for stem, record in folder.manifest.sets.items():
        try:
            if set(record.files) - {index_file(stem)} <= set(intact):
                folder.listing(stem)
                stems.append(stem)
        except DamagedError as error:
            yield damage(record.files[0], error)
    total = sum(file.size for name in intact if (file := folder.manifest.files[name]))
    with progress_bar("Checksums", total, None) as progress:
        yield from wrong_checksums(folder, stems, [name for name in folder.other_files() if name in intact], progress)


def _bad_run_state(folder: Folder) -> Iterator[Finding]:
    try:
        check_run_state(folder)
    except DamagedError as error:
        name = next((name for name in progress_files() if name in str(error)), MANIFEST)
        yield replace(damage(name, error), kind="training state")


def _bad_optimizer_values(folder: Folder) -> Iterator[Finding]:
    """Portable state is read, since earlier releases marked nothing. For an engine's own files the mark has to do."""
    state, bad = parse_run_state(folder), []
    if state is None or folder.manifest is None:
        return
    for stem in filter(is_optimizer_file, folder.manifest.sets):
        tensors = read_safetensors(folder, folder.listing(stem)).tensors.values()
        with progress_bar("Values", sum(tensor.nbytes for tensor in tensors), None) as progress:
            bad += [t.name for t in tensors if _has_bad_values(t, t.name.startswith("master/"), progress)]
    if bad := bad or state.non_finite:
        problem = "The training state holds NaN or infinity."
        yield Finding("not finite", tuple(bad), problem, "Training diverged.", "Use an earlier checkpoint.")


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
