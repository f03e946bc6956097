"""`<stem>.stripes.json`: the formula by which a set's tensors lie in the ranks' own files."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from dist_tiedsave.core.stored import DTYPES, Listing, Stored
from dist_tiedsave.core.stripes import Bundle, BundleFiles, StoredStripes, StripedTensor, record_file, stripes_file
from dist_tiedsave.format.data_record import MOST_RANKS, Count, Positive
from dist_tiedsave.format.malformed import decoding, require
from dist_tiedsave.format.text import record_bytes

_Rank = Annotated[int, msgspec.Meta(ge=0, lt=MOST_RANKS)]
_Shape = Annotated[tuple[Positive, ...], msgspec.Meta(max_length=64)]


class _Tensor(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: _Shape
    size: Positive
    offset: Count


class _Bundle(msgspec.Struct, frozen=True):
    ranks: tuple[_Rank, ...]
    tensors: tuple[_Tensor, ...]


def encode_stripes(bundles: Sequence[Bundle]) -> bytes:
    rows = [{"ranks": each.ranks, "tensors": [tensor._asdict() for tensor in each.tensors]} for each in bundles]
    return record_bytes({"bundles": rows})


def decode_stripes(raw: dict[str, Any], path: Path, stem: str, sizes: Mapping[str, int]) -> Listing:
    """`sizes` are those of the set's files, by the manifest."""
    tensors: dict[str, Stored] = {}
    writers: dict[str, int] = {}
    with decoding(path):
        for number, row in enumerate(msgspec.convert(raw["bundles"], list[_Bundle])):
            bundle = Bundle(row.ranks, tuple(StripedTensor(*msgspec.structs.astuple(one)) for one in row.tensors))
            names = (stripes_file(stem, rank, number) for rank in bundle.ranks)
            within = BundleFiles(
                bundle, {part: (name, sizes[name]) for part, name in enumerate(names) if name in sizes}
            )
            _check(within)
            writers |= {name: bundle.ranks[part] for part, (name, _) in within.files.items()}
            for index, tensor in enumerate(bundle.tensors):
                require(tensor.name not in tensors, "a tensor", tensor.name, "listed once")
                tensors[tensor.name] = StoredStripes(*tensor[:3], record_file(stem), index, within)
    return Listing(tensors, files=tuple(writers), writers=writers)


def _check(within: BundleFiles) -> None:
    """The stripes must cover each tensor, and each file must have room for its own."""
    parts, reached = len(within.bundle.ranks), set()
    for tensor in within.bundle.tensors:
        require(tensor.dtype in DTYPES, f"the dtype of {tensor.name}", tensor.dtype, "one that safetensors holds")
        end = tensor.offset + math.prod(tensor.shape)
        require(end <= parts * tensor.size, f"the end of {tensor.name}", end, f"within its {parts} stripes")
        reached.add((tensor.offset // tensor.size, (end - 1) // tensor.size))
    for first, last in reached:
        for part in range(first, last + 1):
            require(part in within.files, "a part with elements", part, "in a file of the manifest")
    nbytes = sum(math.prod(tensor.shape) * tensor.itemsize for tensor in within.bundle.tensors)
    require(nbytes < sum(size for _, size in within.files.values()), "a bundle's bytes", nbytes, "within its files")
