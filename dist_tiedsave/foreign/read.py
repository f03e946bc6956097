"""Opens any source as a described checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from contextlib import suppress

from dist_tiedsave.core.errors import DamagedError, UnsupportedError
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.stored import Listing, Stored
from dist_tiedsave.core.tensors import Piece, TensorSpec, torch_dtype
from dist_tiedsave.foreign.checkpoint import Checkpoint, view
from dist_tiedsave.foreign.dcp import DcpFiles
from dist_tiedsave.foreign.detect import WeightSource
from dist_tiedsave.foreign.findings import Finding
from dist_tiedsave.foreign.pickles import read_pickles
from dist_tiedsave.foreign.safetensors_pieces import read_pieces
from dist_tiedsave.foreign.shards import survey
from dist_tiedsave.foreign.verl import VerlFiles
from dist_tiedsave.foreign.zero import ZeroFiles
from dist_tiedsave.foreign.zero_whole import ZeroCheckpoint
from dist_tiedsave.storage.checksums import sum_share
from dist_tiedsave.storage.folder import Folder, Reader
from dist_tiedsave.storage.local import mapped
from dist_tiedsave.storage.records import read_header


def read_source(source: WeightSource, *, masters: bool = False, lazy: bool = False) -> Checkpoint:
    """With `masters`, trained parameters have the bytes of their master weights, where the source has those.

    With `lazy`, a piece of torch.distributed.checkpoint is looked up only when it is used.
    """
    if source.kind == "deepspeed":
        return ZeroCheckpoint(ZeroFiles(source.path)).weights(masters=masters)
    if source.kind == "dcp":
        return DcpFiles(source.path, lazy=lazy).weights()
    if source.kind == "verl":
        return VerlFiles(source.path).weights()
    if source.kind == "pieces":
        return read_pieces(source.path)
    if source.kind == "pickle":
        return read_pickles(source.path)
    shards = survey(source)
    return read_safetensors(shards.folder, shards.require())


def damage_beside_weights(source: WeightSource, weights: Checkpoint) -> list[Finding]:
    """In the training state of another trainer, whose weights have been read."""
    try:
        with suppress(UnsupportedError):
            if source.kind == "dcp":
                DcpFiles(source.path).require_all_files()
            elif source.kind == "verl" and not weights.absent:
                files = VerlFiles(source.path)
                files.scheduler()
                files.optimizer(weights)
    except DamagedError as error:
        problem = "The weights are whole, but training cannot resume."
        return [Finding("damaged file", (source.path.name,), problem, str(error), "Or use an earlier checkpoint.")]
    return []


def read_safetensors(folder: Folder, listing: Listing) -> Checkpoint:
    checkpoint = Checkpoint(_described(folder, listing), [folder.locate(name) for name in listing.files], "safetensors")
    checkpoint.partial = listing.partial
    ties = dict(listing.ties)
    for name in (name for name in listing.files if name not in listing.writers):
        # safetensors' own save_model records each name that it drops, with the name that it kept.
        ties |= {a: kept for a, kept in read_header(folder.locate(name), name)[1].items() if kept in listing.tensors}
    for alias, kept in ties.items():
        if alias not in listing.tensors:
            checkpoint.tie(alias, kept)
            checkpoint.left_out.add(alias)
    return checkpoint


def master_stems(folder: Folder) -> list[str]:
    sets = folder.manifest.sets if folder.manifest else {}
    return [
        stem
        for stem in sets
        if stem.startswith("optimizer") and any(name.startswith("master/") for name in _names_in(folder, stem))
    ]


def _names_in(folder: Folder, stem: str) -> Collection[str]:
    """The manifest names only whole tensors. Where the files are gone, those are all that is known."""
    assert folder.manifest
    with suppress(DamagedError):
        if folder.manifest.has_stripes(stem):
            return folder.listing(stem).tensors
    return folder.manifest.sets[stem].crc32


def our_masters(folder: Folder) -> dict[str, TensorSpec]:
    """The master weights in one of our checkpoints, by the names that the model has in memory."""
    tensors = {name: t for stem in master_stems(folder) for name, t in _described(folder, folder.listing(stem)).items()}
    return {name.removeprefix("master/"): tensor for name, tensor in tensors.items() if name.startswith("master/")}


def wrong_checksums(
    folder: Folder, stems: list[str], others: list[str], progress: Callable[[int], object]
) -> list[Finding]:
    checks = folder.checks({stem: folder.listing(stem) for stem in stems}, others)
    findings = []
    with Reader(folder) as read_into:
        for check in checks:
            if sum_share([check.extent], 0, 1, read_into) != [check.crc32]:
                problem = f"The checksum of {check.what} in {check.extent.file} is wrong."
                cause = "The file was damaged or rewritten after the save."
                findings.append(
                    Finding(
                        "checksum", (check.extent.file,), problem, cause, "Restore it, or use an earlier checkpoint."
                    )
                )
            progress(check.extent.nbytes)
    return findings


def _described(folder: Folder, listing: Listing) -> dict[str, TensorSpec]:
    memory = functools.cache(lambda name: mapped(folder.locate(name)))

    def described(name: str, stored: Stored) -> TensorSpec:
        dtype, pieces = torch_dtype(stored.dtype), []
        for file, offset, low, high in stored.runs(0, stored.nbytes // stored.itemsize):
            if low < high:
                pieces.append(Piece(Span(low, high - low), view(memory(file), offset, high - low, dtype)))
        return TensorSpec(name, dtype, stored.shape, tuple(pieces))

    return {name: described(name, stored) for name, stored in listing.tensors.items()}
