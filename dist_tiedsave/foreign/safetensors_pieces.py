"""The safetensors files in which each rank has written its pieces, through torch's HuggingFaceStorageWriter.

transformers' `distributed_checkpoint=True` writes these. They record where each piece begins, but neither the whole
shapes nor the number of ranks. Without the last rank's file they would look like a smaller model, so only a config or a
live model can prove them whole.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection
from pathlib import Path

import torch

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.spans import box_spans, tiling_fault
from dist_tiedsave.core.tensors import Piece, TensorSpec, torch_dtype
from dist_tiedsave.foreign.checkpoint import Checkpoint, view
from dist_tiedsave.format.malformed import decoding
from dist_tiedsave.format.rank_pieces import SHARDING_KEY, is_rank_file
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.local import mapped
from dist_tiedsave.storage.records import read_header

# A tensor's pieces, by the index at which each begins.
_Boxes = dict[tuple[int, ...], torch.Tensor]


def read_pieces(folder: Path) -> Checkpoint:
    names = sorted(filter(is_rank_file, disk.names_in(folder)))
    boxes: dict[str, _Boxes] = {}
    for name in names:
        stored, metadata = read_header(folder / name, name, of_pieces=True)
        memory = mapped(folder / name)
        with decoding(folder / name):
            places = json.loads(metadata[SHARDING_KEY])
            for key, piece in stored.items():
                offsets = tuple(map(int, places[key]["saved_offsets"]))
                if len(offsets) != len(piece.shape):
                    raise ValueError(f"{key} of shape {piece.shape} begins at {offsets}")
                data = view(memory, piece.offset, piece.nbytes // piece.itemsize, torch_dtype(piece.dtype))
                boxes.setdefault(key, {})[offsets] = data.view(piece.shape)
    absent = _first_absent(names)
    tensors = {key: _joined(key, own) for key, own in boxes.items()}
    for tensor in tensors.values():
        if fault := tiling_fault((piece.span for piece in tensor.pieces), tensor.numel):
            raise DamagedError(
                f"The pieces in {folder} do not make up {tensor.name}: {fault}. Either {absent} is missing, or the "
                "files are from different saves.",
                remedy="Copy the files of every node into an empty folder.",
            )
    return Checkpoint(tensors, [folder / name for name in names], "torch's HuggingFaceStorageWriter", may_lack=absent)


def _joined(name: str, boxes: _Boxes) -> TensorSpec:
    filled = {offsets: data for offsets, data in boxes.items() if data.numel()} or boxes
    ends = [map(sum, zip(offsets, data.shape, strict=True)) for offsets, data in filled.items()]
    shape = tuple(map(max, zip(*ends, strict=False)))
    pieces = [
        Piece(span, data[index])
        for offsets, data in sorted(filled.items())
        for span, index in box_spans(shape, offsets, data.shape)
    ]
    return TensorSpec(name, next(iter(filled.values())).dtype, shape, tuple(pieces))


def _first_absent(names: Collection[str]) -> str:
    """The ranks are numbered from 1, and each may have written several files. There is always a next rank."""
    endings = sorted({name.split("-", 2)[2] for name in names})
    possible = (f"shard-{number:05d}-{ending}" for number in itertools.count(1) for ending in endings)
    return next(name for name in possible if name not in names)
