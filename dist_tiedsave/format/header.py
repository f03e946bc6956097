"""The header of a safetensors file, and the index of a series of them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from dist_tiedsave.core.errors import DamagedError, UnsupportedError
from dist_tiedsave.core.stored import DTYPES, FP4, Stored, dtype_name
from dist_tiedsave.format.rank_pieces import holds_pieces, refuse_pieces
from dist_tiedsave.format.text import checked_name, json_bytes

if TYPE_CHECKING:
    from dist_tiedsave.core.plan import File

# safetensors 0.4 writes this invalid JSON for a file with no tensors. Stock ZeRO-3 leaves such files by its shards.
_OLD_EMPTY_FILE = b'{},"__metadata__":'
TIES_KEY = "tiedsave.ties"
PARTIAL_KEY = "tiedsave.partial"
# A file begins with the length of its header.
PREFIX_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000
_BY_CODE = {code: name for name, (code, _) in DTYPES.items()}
_SUB_BYTE_CODES = ("F6_E2M3", "F6_E3M2")


def encode_header(file: File) -> bytes:
    """The bytes before the first tensor. Nothing in them depends on the engine, the ranks or the time."""
    names = {entry.tensor.name for entry in file.entries}
    metadata = dict(file.set.metadata)
    if ties := {alias: kept for alias, kept in file.set.ties.items() if kept in names}:
        metadata[TIES_KEY] = json.dumps(ties, sort_keys=True)
    if file.set.partial:
        metadata[PARTIAL_KEY] = "true"
    header: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))} if metadata else {}
    for entry in file.entries:
        dtype, shape = dtype_name(entry.tensor.dtype), entry.tensor.shape
        header[entry.tensor.name] = {
            "dtype": DTYPES[dtype][0],
            "shape": (*shape[:-1], shape[-1] * 2) if dtype == FP4 else shape,
            "data_offsets": (entry.offset, entry.offset + entry.tensor.nbytes),
        }
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(PREFIX_BYTES + len(text)) % 64)  # readers that map the file get aligned tensors
    if len(text) > _MAX_HEADER_BYTES:
        raise UnsupportedError(
            f"The header of {file.name} is over safetensors' 100 MB.", remedy="Lower max_shard_size."
        )
    return len(text).to_bytes(PREFIX_BYTES, "little") + text


def length_of(prefix: bytes, size: int, path: Path) -> int:
    """The length of the header of a file of `size` bytes that begins with `prefix`."""
    length = int.from_bytes(prefix, "little")
    if size < PREFIX_BYTES or length > _MAX_HEADER_BYTES:
        raise DamagedError(f"{path} does not begin as a safetensors file does.", remedy="Copy or download it again.")
    if PREFIX_BYTES + length > size:
        _refuse_size(path, size, PREFIX_BYTES + length)
    return length


def decode_header(
    text: bytes, size: int, path: Path, name: str, *, of_pieces: bool = False
) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and metadata of the file at `path`, which has `size` bytes and which its checkpoint calls `name`.

    One rank's pieces are refused, unless the caller knows that it is a file `of_pieces`.
    """
    start = PREFIX_BYTES + len(text)
    if text.startswith(_OLD_EMPTY_FILE):
        text = b"{" + text.removeprefix(b"{},")
    try:
        header = json.loads(text.decode())
        metadata = header.pop("__metadata__", None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("the metadata is not all text")
        if not of_pieces and holds_pieces(path, metadata):
            refuse_pieces(path)
        tensors = {key: _stored(key, value, name, start) for key, value in header.items()}
        end = start
        for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.nbytes)):
            if tensor.offset != end:
                raise ValueError(f"{tensor.name} does not start where the tensor before it ends")
            end += tensor.nbytes
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{path} has a malformed header ({error}).", remedy="Copy or download it again.") from error
    if end != size:
        _refuse_size(path, size, end)
    return tensors, metadata


def is_partial(metadata: Mapping[str, str]) -> bool:
    """Whether the file's set was saved without some of the model's tensors, on purpose."""
    return PARTIAL_KEY in metadata


def ties_in(metadata: Mapping[str, str], tensors: Mapping[str, Stored], path: Path) -> dict[str, str]:
    try:
        ties = json.loads(metadata.get(TIES_KEY, "{}"))
        # A tool that rewrites a file may keep the metadata while it drops or adds tensors.
        return {alias: kept for alias, kept in ties.items() if kept in tensors and alias not in tensors}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(
            f"{path} has a malformed record of ties ({error}).", remedy="Copy or download it again."
        ) from error


def encode_index(files: Sequence[File]) -> bytes:
    entries = [(entry.tensor, file.name.rpartition("/")[2]) for file in files for entry in file.entries]
    metadata = {
        "total_parameters": sum(tensor.numel for tensor, _ in entries if tensor.is_parameter),
        "total_size": sum(tensor.nbytes for tensor, _ in entries),
    }
    return json_bytes({"metadata": metadata, "weight_map": dict(sorted((t.name, name) for t, name in entries))})


def decode_index(raw: dict[str, Any], path: Path) -> dict[str, str]:
    weight_map = raw.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise DamagedError(
            f"{path} has no weight_map.", remedy="Restore it, or rebuild it with `dist-tiedsave repair`."
        )
    return {tensor: checked_name(file, path) for tensor, file in weight_map.items()}


def _stored(key: str, value: Any, file: str, start: int) -> Stored:
    if value["dtype"] in _SUB_BYTE_CODES:
        raise UnsupportedError(f"{key} in {file} has the packed dtype {value['dtype']}. Use the stock loader.")
    shape, (begin, end) = value["shape"], value["data_offsets"]
    if not isinstance(shape, list) or len(shape) > 64:
        raise ValueError(f"{key} has no shape")
    if not all(type(number) is int and 0 <= number < 1 << 62 for number in (*shape, begin, end)):
        raise ValueError(f"the shape or offsets of {key} are not counts")
    dtype = _BY_CODE[value["dtype"]]
    if dtype == FP4:
        if not shape or shape[-1] % 2:
            raise UnsupportedError(f"{key} in {file} has fp4 rows of odd length, which torch cannot hold. Reshape it.")
        shape = [*shape[:-1], shape[-1] // 2]
    tensor = Stored(key, dtype, tuple(shape), file, start + begin)
    if tensor.nbytes != end - begin:
        raise ValueError(f"the offsets of {key} do not fit its shape")
    return tensor


def _refuse_size(path: Path, size: int, expected: int) -> NoReturn:
    fault = "is truncated" if size < expected else "has bytes after its last tensor"
    raise DamagedError(
        f"{path} {fault}: it has {size:,} bytes and its header needs {expected:,}.",
        remedy="Copy or download it again, or use an earlier checkpoint.",
    )
