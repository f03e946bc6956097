"""The one save path, as phases in order.

    with begin_save(...) as save:            the ranks meet
        staged = begin_staging(save)         rank 0 makes the staging folder
        ...                                  the caller writes its small files into staged.folder
        planned = plan_files(staged, contents)
        finish(planned, after_commit)        write_tensors, commit, and then copy and prune

Every phase is collective.
"""

from __future__ import annotations

import functools
import itertools
import posixpath
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import torch

from dist_tiedsave.core.errors import TiedSaveError, abbreviate, our_errors
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import belongs_to
from dist_tiedsave.core.options import Options, parse_size
from dist_tiedsave.core.plan import Plan
from dist_tiedsave.core.routes import Routes, Suppliers, make_routes
from dist_tiedsave.core.stripes import record_file
from dist_tiedsave.core.tensors import TensorSet, TensorSpec
from dist_tiedsave.format.manifest import MANIFEST, FileRecord, Manifest
from dist_tiedsave.format.run_state import StateKind
from dist_tiedsave.format.stripes_record import encode_stripes
from dist_tiedsave.pipeline.progress import progress_bar
from dist_tiedsave.pipeline.reentry import not_reentrant
from dist_tiedsave.pipeline.save.after_commit import AfterCommit, copy_and_prune
from dist_tiedsave.pipeline.save.background import Background, wait_for_all
from dist_tiedsave.pipeline.save.contents import Checksums, Contents, ModelConfigs, Report
from dist_tiedsave.pipeline.save.divergence import ValueWatch
from dist_tiedsave.pipeline.save.inventory import flush_others, make_manifest
from dist_tiedsave.pipeline.save.kept_plan import Headers, KeptPlan
from dist_tiedsave.pipeline.save.new_manifest import reconcile
from dist_tiedsave.pipeline.save.own_stripes import OwnStripes, take_out_stripes
from dist_tiedsave.pipeline.save.replicas import confirm_helpers
from dist_tiedsave.pipeline.save.spare_copy import without_spare_copy
from dist_tiedsave.pipeline.save.staged_save import Save, StagedSave
from dist_tiedsave.pipeline.save.tensor_files import write_files, write_indexes
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.stores.retry_deadline import RETRY_DEADLINE
from dist_tiedsave.transfer.cpu_memory import snapshot, wait_for_devices
from dist_tiedsave.transfer.scatter import whole_on_every_rank
from dist_tiedsave.transfer.team import Team, meet
from dist_tiedsave.transfer.threads import UPLOAD_BYTES, thread_count


@dataclass(frozen=True)
class Planned:
    """A save that needs nothing live any more, but for the bytes of its tensors."""

    staged: StagedSave
    contents: Contents
    plan: Plan
    routes: Routes
    headers: Headers
    stripes: OwnStripes
    # The files of all ranks' stripes, each with the stem of its set.
    stripe_files: dict[str, str]
    threads: int

    @property
    def nbytes(self) -> int:
        return self.plan.nbytes + self.stripes.nbytes

    def with_own_files(self) -> Plan:
        """All that this rank may have to read."""
        return Plan(self.plan.sets, self.plan.files + self.stripes.files)

    def is_supplied_here(self) -> Callable[[TensorSpec], bool]:
        suppliers = Suppliers(self.plan, self.routes)
        own = {entry.tensor for file in self.stripes.files for entry in file.entries}
        return lambda tensor: tensor in own or suppliers.is_me(tensor, self.staged.team.rank)


@dataclass(frozen=True)
class Written:
    """A save whose files are all written and flushed."""

    planned: Planned
    checksums: Checksums
    # On rank 0, by the stem of their set.
    stripe_files: dict[str, dict[str, FileRecord]]
    other_files: dict[str, FileRecord | None]
    # The first few tensors that show that training has diverged.
    non_finite: list[str]


@contextmanager
def begin_save(
    call: str,
    path: Path,
    options: Options,
    *,
    alone: bool,
    owner: Background | None = None,
    within: AbstractContextManager[object] | None = None,
    began: float | None = None,
) -> Iterator[Save]:
    """Meets the other ranks, unless this one saves `alone`. If the body raises, nothing of the save stays.

    `owner` is the front end's, whose earlier failure is raised here. `within` is entered first and left last, which
    for a background save is when its thread ends. `began` is when training stopped for it, if that was earlier.
    """
    began = began or time.monotonic()
    with not_reentrant(call), ExitStack() as resources:
        resources.enter_context(suppress(_NoCommit))
        if within is not None:
            resources.enter_context(within)
        wait_for_all(owner)
        RETRY_DEADLINE.begin(options.timeout)
        resources.enter_context(our_errors())
        # Folders are removed after the team has ended. Otherwise, when one rank fails, the others would report the
        # loss of the staging folder and not its cause.
        folders = resources.enter_context(ExitStack())
        withheld = resources.enter_context(_failing_if_set())
        meeting = meet(call, path.name, options.timeout, alone=alone, facts=options.shared())
        yield Save(resources.enter_context(meeting), path, options, began, resources, folders, withheld)


class _NoCommit(BaseException):
    """Ends a dry run, or a save that is withheld, as a failure would end it. Nothing of it stays on disk."""


@contextmanager
def _failing_if_set() -> Iterator[threading.Event]:
    event = threading.Event()
    yield event
    if event.is_set():
        raise _NoCommit


def plan_files(staged: StagedSave, contents: Contents, kept: KeptPlan | None = None) -> Planned:
    """Decides where each tensor goes and who writes it, and writes the configs."""
    team, options, kept = staged.team, staged.save.options, kept or KeptPlan()
    sets = [_in_one_file_where_stock_has(tensor_set, options) for tensor_set in contents.sets]
    sets, stripes = take_out_stripes(staged, sets)
    stripe_files = _files_of_all_ranks(team, stripes)
    plan, headers = kept.agreed(team, sets, parse_size(options.max_shard_size))
    staged.collect()
    locations = team.gather(staged.place(tuple(plan.groups.values())))
    for configs in contents.configs:
        _write_with_values(staged, configs)
    if team.rank == 0:
        _write_configs(staged, contents, plan)
        staged.staging.begin_tensor_files([*(file.name for file in plan.files), *stripe_files])
    threads = _threads_for(staged, plan)
    routes = team.lead(lambda: make_routes(plan, locations, options.writers, has_threads=threads > 1))
    planned = Planned(staged, contents, plan, routes, headers, stripes, stripe_files, threads)
    wait_for_devices(planned.with_own_files().sources())
    return replace(planned, routes=confirm_helpers(team, plan, routes))


def _files_of_all_ranks(team: Team, stripes: OwnStripes) -> dict[str, str]:
    """Collective."""
    if not stripes.bundles:
        return {}
    own = [(file.name, file.set.stem) for file in stripes.files]
    files: dict[str, str] = team.decide(own, lambda ranks: dict(itertools.chain(*ranks)))
    return files


def _threads_for(staged: StagedSave, plan: Plan) -> int:
    """Values that have to be fetched, as offloaded ones do, are held whole, so one thread takes them."""
    pieces = (piece for tensor in plan.sources() for piece in tensor.pieces)
    if staged.save.options.writers == 1 or not all(isinstance(piece.source, torch.Tensor) for piece in pieces):
        return 1
    return thread_count(bytes_per_thread=UPLOAD_BYTES) if disk.traits(staged.path).is_remote else thread_count()


def write_tensors(planned: Planned, *, show_progress: bool = True) -> Written:
    staged, plan, team = planned.staged, planned.plan, planned.staged.team
    show = staged.save.options.progress if team.rank == 0 and show_progress else False
    staging = staged.staging
    before_finish = staging.before_finishing_file
    watch = ValueWatch() if planned.contents.state else None
    if team.rank == 0:
        _write_records(planned)
    with progress_bar(f"Saving {staged.path.name}", planned.nbytes, show) as progress:
        checksums, own_files = write_files(
            team, plan, planned.routes, staging.tensor_folder, progress, before_finish, planned.headers.of, watch,
            planned.stripes, planned.threads,
        )  # fmt: skip
    stripe_files: dict[str, dict[str, FileRecord]] = {}
    if planned.stripe_files:
        for name, record in itertools.chain(*team.gather(list(own_files.items()))):
            stripe_files.setdefault(planned.stripe_files[name], {})[name] = record
    if team.rank == 0:
        write_indexes(plan, staged.folder)
        for configs in planned.contents.all_configs():
            _amend(staged.folder, configs, checksums)
    non_finite = watch.diverged(team, planned.contents) if watch else []
    return Written(planned, checksums, stripe_files, flush_others(staged, plan, planned.stripe_files), non_finite)


def _amend(folder: Path, configs: ModelConfigs, checksums: Checksums) -> None:
    if configs.arranged.amendments:
        for name, amend in configs.arranged.amendments(checksums[configs.stem]).items():
            path = folder / configs.folder / name
            disk.write_bytes(path, amend(disk.read_bytes(path)))


def commit(written: Written) -> Report:
    """The report has no files if the save is withheld, because it is not finite and would replace what is."""
    staged, plan = written.planned.staged, written.planned.plan
    files = staged.team.lead(lambda: _commit_on_rank_0(written))
    if written.non_finite and staged.team.rank == 0:
        _warn_of_divergence(staged.path, written.non_finite, is_committed=bool(files))
    if not files:
        staged.save.withheld.set()
        return Report()
    ties = {alias: kept for tensor_set in plan.sets for alias, kept in tensor_set.ties.items()}
    state, nbytes = written.planned.contents.state, written.planned.nbytes
    if state and state.kind is not StateKind.PORTABLE:
        nbytes += sum(record.size for record in written.other_files.values() if record)
    seconds = time.monotonic() - staged.save.began
    return Report(files, nbytes, ties, seconds, staged.path, state.global_step if state else None, seconds)


def _commit_on_rank_0(written: Written) -> tuple[str, ...]:
    planned = written.planned
    staged, plan, contents = planned.staged, planned.plan, planned.contents
    timeout = staged.save.options.timeout
    state = contents.state and msgspec.structs.replace(contents.state, non_finite=written.non_finite)
    manifest = make_manifest(
        staged, plan, written.checksums, written.stripe_files, written.other_files, state, planned.headers.of
    )
    # The commit flushes and deletes, and where there is no rename it copies.
    with staged.team.ticking_while(lambda: disk.size_under(staged.path), silent=True):
        staged.staging.await_files(_sizes_by_path(planned, manifest), timeout)
        if state:
            manifest = without_spare_copy(manifest, state, staged, plan)
        complete = functools.partial(reconcile, contents, bool(written.non_finite))
        is_committed = staged.staging.commit(manifest, timeout, complete)
    return (*manifest.files, MANIFEST) if is_committed else ()


def _warn_of_divergence(path: Path, tensors: list[str], *, is_committed: bool) -> None:
    if is_committed:
        outcome = (
            "is marked as not finite: it replaces no finite checkpoint, and a search for the newest passes over it"
        )
    else:
        outcome = "keeps its finite weights, and this save is dropped. To examine it, save under another name"
    logger.warning(
        "Training has diverged: there is NaN or infinity in %s. %s %s.", abbreviate(tensors, 3), path, outcome
    )


def finish(planned: Planned, after_commit: AfterCommit, *, show_progress: bool = True) -> Report:
    save, written = planned.staged.save, write_tensors(planned, show_progress=show_progress)
    report = commit(written)
    if not report.files:
        return report
    if written.non_finite:
        after_commit = replace(after_commit, latest=None)
    copy_and_prune(save.team, save.path, save.options.timeout, after_commit)
    seconds = time.monotonic() - save.began
    report = replace(report, seconds=seconds, stall_seconds=seconds)
    if save.team.rank == 0 and planned.contents.state is None:  # a checkpoint's front end tells of it
        logger.info("Saved %s: %.1f MB in %.2f s.", save.path, report.bytes / 1e6, report.seconds)
    return report


def finish_in_background(
    planned: Planned,
    after_commit: AfterCommit,
    background: Background,
    then: Callable[[Report], None],
    *,
    reports: bool,
) -> float:
    """Returns the stall, once this rank's pieces are copied to CPU memory. A thread then takes over the save."""
    save = planned.staged.save
    copied = snapshot(planned.with_own_files(), background.memory, planned.is_supplied_here(), save.team.tick).files
    common, own = copied[: len(planned.plan.files)], copied[len(planned.plan.files) :]
    planned = replace(
        planned,
        plan=Plan(planned.plan.sets, common),
        stripes=replace(planned.stripes, files=own),
        threads=max(1, planned.threads // 2),  # the training and its loader need cores too
    )
    resources, stall = save.resources.pop_all(), time.monotonic() - save.began

    def rest() -> None:
        with nullcontext() if reports else suppress(TiedSaveError), resources:
            report = finish(planned, after_commit, show_progress=False)
            then(replace(report, stall_seconds=stall))

    background.start(rest)
    return stall


@contextmanager
def begin_dry_run(call: str, path: Path, options: Options) -> Iterator[Save]:
    """As `begin_save`, for a body that stops after `plan_files`."""
    with begin_save(call, path, options, alone=False) as save:
        yield save
        save.withheld.set()


def _in_one_file_where_stock_has(tensor_set: TensorSet, options: Options) -> TensorSet:
    folder, base = posixpath.split(tensor_set.stem)
    if folder or base.partition(".")[0] != "model":
        return tensor_set
    if options.wants_one_file(sum(tensor.nbytes for tensor in tensor_set.tensors)):
        return replace(tensor_set, splittable=False)
    return tensor_set


def _sizes_by_path(planned: Planned, manifest: Manifest) -> dict[Path, int | None]:
    tensor_files, staging = {*(file.name for file in planned.plan.files), *planned.stripe_files}, planned.staged.staging
    return {
        (staging.tensor_folder if name in tensor_files else staging.folder) / name: record.size if record else None
        for name, record in manifest.files.items()
    }


def _write_with_values(staged: StagedSave, configs: ModelConfigs) -> None:
    """Runs the part of a model's own saving code that needs some of its tensors whole. Collective."""
    arranged = configs.arranged
    if arranged.write_with is None:
        return
    tensors = {tensor.key: tensor for tensor in arranged.whole}
    values = {key: whole_on_every_rank(staged.team, tensor) for key, tensor in tensors.items()}
    if staged.team.rank == 0:
        with staged.foreign_writes() as folder:
            arranged.write_with(folder / configs.folder, {t.name: values[t.key] for t in arranged.whole})


def _write_configs(staged: StagedSave, contents: Contents, plan: Plan) -> None:
    # A user's hook may have saved the same weights here already.
    for name in disk.files_under(staged.folder):
        if name == MANIFEST or any(belongs_to(tensor_set.stem, name) for tensor_set in plan.sets):
            disk.delete(staged.folder / name)
    for file in plan.files:
        disk.make_folder((staged.folder / file.name).parent)
    with staged.foreign_writes() as folder:
        for configs in contents.all_configs():
            configs.arranged.write_files(folder / configs.folder)


def _write_records(planned: Planned) -> None:
    """These are values by now, and nothing live, so a background save does not hold up training for them."""
    staged, contents = planned.staged, planned.contents
    for name, data in contents.files.items():
        staged.write(name, data)
    for name, record in contents.optimizer_records.items():
        staged.write(name, record.encode())
    for stem, bundles in planned.stripes.bundles.items():
        staged.write(record_file(stem), encode_stripes(bundles))
