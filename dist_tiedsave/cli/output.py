"""What the commands print for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING

from dist_tiedsave.core.errors import abbreviate
from dist_tiedsave.core.text import size

if TYPE_CHECKING:
    from dist_tiedsave.cli.doctor.diagnosis import Diagnosis, Failure
    from dist_tiedsave.foreign.findings import Finding
    from dist_tiedsave.offline.convert import ConvertReport
    from dist_tiedsave.offline.diff import Comparison
    from dist_tiedsave.offline.runs import RunSummary, RunVerdict
    from dist_tiedsave.offline.summary import Resumes, Summary
    from dist_tiedsave.offline.verify import Verdict

_MOST_LINES = 10


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _rows(title: str, values: list[str]) -> Iterator[str]:
    more = [f"and {len(values) - _MOST_LINES} more"] if len(values) > _MOST_LINES else []
    for index, value in enumerate(values[:_MOST_LINES] + more):
        yield f"{'' if index else title:<13}{value}"


def _row(title: str, value: str | None) -> Iterator[str]:
    """Yields nothing if there is no value."""
    return _rows(title, [value] if value else [])


def _finding(finding: Finding, label: str = "") -> Iterator[str]:
    yield ""
    yield f"{label or finding.kind.upper()}: {finding.problem}"
    yield from _row("  where", abbreviate(finding.subjects, 4))
    yield from _row("  cause", finding.cause)
    if label != "MENDED":
        yield from _row("  remedy", finding.remedy)


def summary(found: Summary) -> Iterator[str]:
    yield from _rows("format", [found.format, *(f"also {other}" for other in found.also_holds)])
    yield from _row("written by", found.written_by)
    yield from _row("model", found.architecture)
    yield from _row("weights", f"{_count(found.tensors, 'tensor')}, {found.parameters:,} elements, {size(found.bytes)}")
    yield from _rows("dtypes", [f"{dtype}: {count:,}" for dtype, count in found.dtypes.items()])
    yield from _rows("files", [f"{name} ({size(nbytes)})" for name, nbytes in found.files.items()])
    yield from _rows("beside it", found.other_weights)
    unrecorded = "none recorded" + ("; the config says tied" if found.config_says_tied else "")
    yield from _rows("ties", [f"{alias} = {kept}" for alias, kept in found.ties.items()] or [unrecorded])
    if found.resumes:
        yield from _training_state(found.resumes)


def _training_state(state: Resumes) -> Iterator[str]:
    where = "on any engine"
    if state.weights_only:
        where = f"with its weights alone, because {state.weights_only}"
    elif state.native:
        where = f"under the same engine, because {state.native}"
    yield from _row("resumes", f"{where} (saved by {state.engine} on {state.ranks} ranks)")
    if state.step is not None:
        yield from _row("step", f"{state.step:,}")
    if state.samples is not None:
        yield from _row("samples", f"{state.samples:,}, in epoch {state.epoch}")
    if state.optimizer_bytes:
        yield from _row("optimizer", _optimizer(state))
    if state.run:
        yield from _row("run", f"{state.run}, {_origin(state)}")
    yield from _row("NOT FINITE", abbreviate(state.non_finite, 4))


def _origin(state: Resumes) -> str:
    return f"resumed from {state.resumed_from}" if state.resumed_from else "started anew"


def _optimizer(state: Resumes) -> str:
    classes = [name or "class not recorded" for name in state.optimizer_classes]
    return f"{', '.join(classes) or 'in its own files'}, {size(state.optimizer_bytes)}"


def run_summary(found: RunSummary) -> Iterator[str]:
    width = max(len(PurePath(checkpoint.path).name) for checkpoint in found.checkpoints) + 2
    yield f"{'checkpoint':<{width}}{'step':>10}{'samples':>16}{'size':>10}  {'run':<10}optimizer"
    for checkpoint in found.checkpoints:
        state, step, samples, about = checkpoint.resumes, "-", "-", "not saved through dist-tiedsave"
        if state:
            step, samples = ("-" if count is None else f"{count:,}" for count in (state.step, state.samples))
            about = _optimizer(state) if state.optimizer_bytes else "none: weights only"
        if state and state.non_finite:
            about = f"NOT FINITE: {abbreviate(state.non_finite, 2)}"
        if checkpoint.fault:
            about = f"DAMAGED: {checkpoint.fault}"
        name, run = PurePath(checkpoint.path).name, state.run[:8] if state and state.run else "-"
        yield f"{name:<{width}}{step:>10}{samples:>16}{size(checkpoint.bytes):>10}  {run:<10}{about}"
    runs = {c.resumes.run[:8]: _origin(c.resumes) for c in found.checkpoints if c.resumes and c.resumes.run}
    for run, origin in runs.items():
        yield f"run {run} {origin}"


def run_verdict(found: RunVerdict) -> Iterator[str]:
    for checkpoint in found.checkpoints:
        result = _count(len(checkpoint.findings), "finding") if checkpoint.findings else "healthy"
        yield f"{PurePath(checkpoint.path).name}: {result}"
        for finding in checkpoint.findings:
            yield from _finding(finding)
        if checkpoint.findings:
            yield ""
    if found.would_resume:
        yield f"A resume would take {found.would_resume}."
    elif found.would_refuse:
        yield f"A resume with an optimizer would be refused: {found.would_refuse}"
    else:
        yield "There is none to resume from."


def verdict(found: Verdict) -> Iterator[str]:
    yield from _row("format", found.format)
    yield from _rows("checksums", ["checked" if found.checksums else "none to check"])
    yield from _row("model", found.architecture)
    yield from _rows("ties", [f"{alias} = {source}: {state}" for alias, source, state in found.ties] or ["none"])
    others = [f"{name} ({model})" if model else name for name, model in found.also_checked.items()]
    yield from _rows("also checked", others)
    yield from _rows("notes", found.notes)
    for finding in found.findings:
        yield from _finding(finding)
    yield ""
    yield f"{_count(len(found.findings), 'finding')}." if found.findings else "Healthy."


def comparison(found: Comparison) -> Iterator[str]:
    yield from _rows("only in A", found.only_in_a)
    yield from _rows("only in B", found.only_in_b)
    lines = []
    for item in found.differences:
        largest = "-" if item.largest is None else f"{item.largest:.3g}"
        detail = f"{item.detail}, " if item.detail else ""
        lines.append(f"{largest:<10} {item.name} ({detail}{item.elements:,} differ)")
    yield from _rows("largest", lines)
    if found.is_equal:
        yield f"Equal: all {found.compared} tensors."
    else:
        yield f"{len(found.differences)} of the {found.compared} tensors in both differ."


def converted(found: ConvertReport) -> Iterator[str]:
    yield from _row("read", found.source)
    yield from _rows("wrote", [f"{found.output} ({size(found.report.bytes)} of tensors)"])
    yield from _row("files", abbreviate(found.report.files))
    yield from _rows("ties", [f"{alias} = {kept}" for alias, kept in found.report.ties.items()])
    yield from _rows("notes", found.notes)
    for finding in found.mended:
        yield from _finding(finding, "MENDED")
    for finding in found.lost:
        can_be_recovered = found.elsewhere or finding.kind == "misshapen"
        yield from _finding(finding, "NOT MENDED" if can_be_recovered else "GONE FOR GOOD")


def _ranks(ranks: list[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {abbreviate(ranks)}"


def failure(found: Failure) -> str:
    return f'The step "{found.step}" failed on {_ranks(found.ranks)}. {found.cause.rstrip(".")}. {found.remedy}'


def diagnosis(found: Diagnosis) -> Iterator[str]:
    versions = [f"{name} {version or 'is not installed'}" for name, version in found.versions.items()]
    yield from _rows("versions", versions)
    if found.ranks:
        nodes = Counter(rank.host for rank in found.ranks)
        devices = Counter(rank.device_name or "CPU" for rank in found.ranks)
        yield from _row(
            "ranks", f"{len(found.ranks)}, over {found.backend}" if found.backend else str(len(found.ranks))
        )
        yield from _rows("nodes", [f"{node} ({_count(count, 'rank')})" for node, count in nodes.items()])
        yield from _rows("devices", [f"{device} ({_count(count, 'rank')})" for device, count in devices.items()])
    yield from _row("folder", found.folder)
    if seeing := found.ranks_that_see_folder:
        yield from _rows("seen by", ["all ranks" if len(seeing) == len(found.ranks) else f"only {_ranks(seeing)}"])
    if disk := found.file_system:
        calls = {"rename": disk.rename, "locks": disk.locks, "fallocate": disk.fallocate}
        working = ", ".join(f"{call}: {'yes' if works else 'no'}" for call, works in calls.items())
        yield from _rows("file system", [f"{disk.kind}, {size(disk.free_bytes)} free", working])
    if speed := found.write_speed:
        rate = size(speed.bytes / speed.seconds)
        yield from _rows("write speed", [f"{rate}/s ({size(speed.bytes)} in {speed.seconds:.2f} s)"])
    yield from _row("passed", ", ".join(found.passed))
    yield from _rows("notes", found.notes)
    yield ""
    if found.failure:
        yield f"FAILED: {found.failure.step}"
        yield from _row("  where", _ranks(found.failure.ranks))
        yield from _row("  cause", found.failure.cause)
        yield from _row("  remedy", found.failure.remedy)
    else:
        yield "Healthy."
