"""The one save path: meet, plan, write, checksum, commit."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from dist_tiedsave.checkpoint import background
from dist_tiedsave.checkpoint.contents import Contents, Report
from dist_tiedsave.checkpoint.draft import Draft
from dist_tiedsave.checkpoint.progress import progress_bar
from dist_tiedsave.checkpoint.record import is_editable, over_earlier, provenance
from dist_tiedsave.checkpoint.reentry import not_reentrant
from dist_tiedsave.core.errors import our_errors
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import belongs_to, index_file
from dist_tiedsave.core.options import Options, parse_size
from dist_tiedsave.core.plan import Entry, File, Plan, make_plan
from dist_tiedsave.core.routes import Routes, Suppliers, make_routes
from dist_tiedsave.storage import disk, writer
from dist_tiedsave.storage.checksums import Extent, crc32, sum_share
from dist_tiedsave.storage.folder import Folder, Reader
from dist_tiedsave.storage.header import encode_header, encode_index
from dist_tiedsave.storage.manifest import MANIFEST, FileRecord, Manifest, SetRecord
from dist_tiedsave.transfer.gather import Gather
from dist_tiedsave.transfer.host import HostMemory, snapshot, wait_for_devices
from dist_tiedsave.transfer.team import Team, meet


def save(
    call: str,
    path: Path,
    options: Options,
    compose: Callable[[Draft], Contents],
    *,
    alone: bool,
    memory: HostMemory | None = None,
    then: Callable[[Team], None] = lambda team: None,
    ended: Callable[[bool], None] | None = None,
) -> Report:
    """Saves what `compose` returns, then calls `then` on every rank. Collective unless `alone`.

    Given `memory`, it returns once the tensors are copied there, and a thread does the rest. `ended` is told last
    whether all went well.
    """
    began = time.monotonic()
    with not_reentrant(call), ExitStack() as stack:
        if ended:
            stack.push(lambda kind, *_: ended(kind is None))
        background.wait()
        draft = _begin(stack, call, path, options, alone=alone)
        team, contents = draft.team, compose(draft)
        plan, routes = _prepare(draft, contents, options)
        wait_for_devices(plan.sources())
        if memory is None:
            return _finish(draft, plan, routes, contents, options, then, began)

        suppliers = Suppliers(plan, routes)
        plan = snapshot(plan, memory, lambda tensor: suppliers.is_me(tensor, team.rank), team.tick)
        rest = stack.pop_all()

        def finish() -> None:
            with rest:
                _finish(draft, plan, routes, contents, options, then, began, show_progress=False)

        background.start(finish)
        return Report()


class _Rehearsed(BaseException):
    """Ends a rehearsal as a failure would end a save, so that nothing of it stays on disk."""


def rehearse(call: str, path: Path, options: Options, compose: Callable[[Draft], Contents]) -> None:
    """Meets, plans and writes the small files, as a save does, and stops before the tensors. Collective."""
    with not_reentrant(call):
        background.wait()
        with suppress(_Rehearsed), our_errors(), ExitStack() as cleanup:
            with meet(call, path.name, options.timeout, alone=False, facts=options.shared()) as team:
                draft = Draft(team, path, options.timeout, cleanup)
                _prepare(draft, compose(draft), options)
            raise _Rehearsed


def _begin(stack: ExitStack, call: str, path: Path, options: Options, *, alone: bool) -> Draft:
    # The team ends first: if the staging folder went first, peers would report its loss and not the cause.
    stack.enter_context(our_errors())
    cleanup = stack.enter_context(ExitStack())
    team = stack.enter_context(meet(call, path.name, options.timeout, alone=alone, facts=options.shared()))
    return Draft(team, path, options.timeout, cleanup)


def _prepare(draft: Draft, contents: Contents, options: Options) -> tuple[Plan, Routes]:
    """Plans the files, writes those that are not weights, and settles who writes what."""
    team = draft.team
    plan = make_plan(contents.sets, parse_size(options.max_shard_size))
    team.agree(plan.outline())
    draft.collect()
    places = team.gather(draft.place(tuple(plan.groups().values())))

    def lead() -> Routes:
        # A user's hook may have saved the same weights here already.
        for name in disk.files_under(draft.folder):
            if name == MANIFEST or any(belongs_to(tensor_set.stem, name) for tensor_set in plan.sets):
                (draft.folder / name).unlink()
        for file in plan.files:
            (draft.folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        with draft.foreign_writes() as folder:
            for write in contents.before:
                write(folder)
        return make_routes(plan, places, options.writers)

    return plan, team.lead(lead)


def _finish(
    draft: Draft,
    plan: Plan,
    routes: Routes,
    contents: Contents,
    options: Options,
    then: Callable[[Team], None],
    began: float,
    *,
    show_progress: bool = True,
) -> Report:
    team = draft.team
    total = sum(file.nbytes for file in plan.files)
    show = options.progress if team.rank == 0 and show_progress else False
    with progress_bar(f"Saving {draft.path.name}", total, show) as progress:
        sums = write_files(team, plan, routes, draft.folder, progress)
    if team.rank == 0:
        _write_indexes(plan, draft.folder)
        for amend in contents.after:
            amend(draft.folder, sums)
    others = _flush_others(draft, plan)

    def commit() -> tuple[str, ...]:
        manifest = _manifest(draft, plan, sums, others, contents)
        if not plan.sets:
            manifest = _with_stock_sets(manifest, draft)
        # It flushes and deletes, and where there is no rename it copies.
        with team.ticking_while(lambda: disk.size_under(draft.path), silent=True):
            draft.staging.commit(over_earlier(manifest, contents, draft.path))
        return (*manifest.files, MANIFEST)

    files = team.lead(commit)
    then(team)
    ties = {alias: kept for tensor_set in plan.sets for alias, kept in tensor_set.ties.items()}
    report = Report(files, total, ties, time.monotonic() - began)
    if team.rank == 0:
        logger.info("Saved %s: %.1f MB in %.2f s.", draft.path, total / 1e6, report.seconds)
    return report


def write_files(
    team: Team, plan: Plan, routes: Routes, folder: Path, progress: Callable[[int], object]
) -> dict[str, dict[str, int]]:
    """Writes and flushes the plan's files. Returns each tensor's checksum, by stem and name. Collective."""
    header = functools.cache(encode_header)
    shared = {file for file, owner in zip(plan.files, routes.owners, strict=True) if routes.writes_beside(owner, owner)}
    if shared:
        for file, owner in zip(plan.files, routes.owners, strict=True):
            if owner == team.rank and file in shared:
                writer.create(folder / file.name, header(file), file.nbytes)
                if not file.nbytes:
                    with team.waiting_for_disk():
                        disk.sync(folder / file.name)
        team.barrier()
    shares: list[dict[Entry, int]] = []

    def open_file(file: File) -> writer.Writer:
        share: dict[Entry, int] = {}
        shares.append(share)
        return writer.Writer(
            folder / file.name, header(file), share, created=file in shared, flushing=team.waiting_for_disk
        )

    Gather(team, plan, routes, open_file, progress).run()
    own = {entry: 0 for file in plan.files for entry in file.entries}
    for share in shares:
        for entry, crc in share.items():
            own[entry] ^= crc
    total = dict(zip(own, team.xor(list(own.values())), strict=True))
    sums: dict[str, dict[str, int]] = {}
    for file in plan.files:
        sums.setdefault(file.set.stem, {}).update({entry.tensor.name: total[entry] for entry in file.entries})
    return sums


def _write_indexes(plan: Plan, folder: Path) -> None:
    for tensor_set in plan.sets:
        files = [file for file in plan.files if file.set is tensor_set]
        if len(files) > 1:
            (folder / index_file(tensor_set.stem)).write_bytes(encode_index(files))


def _flush_others(draft: Draft, plan: Plan) -> dict[str, FileRecord | None]:
    """Flushes and checksums every other file in the draft. An engine's own can be large, so the ranks share them."""
    team, folder = draft.team, draft.folder
    seeing = team.gather(draft.sees)

    def survey() -> tuple[list[Extent], list[int]]:
        names = sorted(set(disk.files_under(folder)) - {file.name for file in plan.files})
        return [Extent(n, 0, (folder / n).stat().st_size) for n in names], [r for r, sees in enumerate(seeing) if sees]

    extents, ranks = team.lead(survey)
    sums = [0] * len(extents)
    if draft.sees:
        share = ranks.index(team.rank)
        for extent in extents[share :: len(ranks)]:
            with team.waiting_for_disk():
                disk.sync(folder / extent.file)
            team.tick()
        with Reader(Folder(folder)) as read_into:
            sums = sum_share(extents, share, len(ranks), read_into, team.tick)
    indexes = {index_file(tensor_set.stem) for tensor_set in plan.sets}
    return {
        extent.file: None if is_editable(extent.file) and extent.file not in indexes else FileRecord(extent.nbytes, crc)
        for extent, crc in zip(extents, team.xor(sums), strict=True)
    }


def _manifest(
    draft: Draft,
    plan: Plan,
    sums: Mapping[str, dict[str, int]],
    others: dict[str, FileRecord | None],
    contents: Contents,
) -> Manifest:
    files: dict[str, FileRecord | None] = {}
    sets = {s.stem: SetRecord([], dict(s.ties), sums[s.stem]) for s in plan.sets}
    for file in plan.files:
        header = encode_header(file)
        files[file.name] = FileRecord(len(header) + file.nbytes, crc32(header))
        sets[file.set.stem].files.append(file.name)
    for stem, record in sets.items():
        if len(record.files) > 1:
            record.files.append(index_file(stem))
    return Manifest(draft.staging.id, sets, files | others, [], contents.state, provenance(draft.team.size))


def _with_stock_sets(manifest: Manifest, draft: Draft) -> Manifest:
    """Lists the weights that stock code wrote as if they were ours, so that they load and are replaced alike."""
    folder, files, sets = Folder(draft.folder), dict(manifest.files), {}
    for stem in (stem for stem in ("model", "adapter_model") if folder.has_set(stem)):
        listing = folder.listing(stem)
        names = [*listing.files, index_file(stem)] if index_file(stem) in files else list(listing.files)
        tensors = [Extent(t.file, t.offset, t.nbytes) for t in listing.tensors.values()]
        sizes = {name: (draft.folder / name).stat().st_size for name in names}
        headers = [Extent(n, 0, min((t.offset for t in tensors if t.file == n), default=sizes[n])) for n in names]
        with Reader(folder) as read_into:
            sums = sum_share(headers + tensors, 0, 1, read_into, draft.team.tick)
        files |= {name: FileRecord(sizes[name], crc) for name, crc in zip(names, sums, strict=False)}
        sets[stem] = SetRecord(names, {}, dict(zip(listing.tensors, sums[len(names) :], strict=True)))
    return replace(manifest, files=files, sets=sets)
