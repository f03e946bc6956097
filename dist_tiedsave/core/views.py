"""Reading and writing a range of any tensor's elements, without ever copying the whole of it."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.core.tensors import Piece, TensorSpec


def blocks(data: torch.Tensor, low: int, high: int) -> Iterator[torch.Tensor]:
    """Views that hold, one after another, elements [low, high) of `data` in row-major order."""
    if data.is_contiguous():
        yield data.view(-1)[low:high]
        return
    row = data.numel() // data.shape[0]
    while low < high:
        index, column = divmod(low, row)
        rows = 0 if column else (high - low) // row
        if rows:
            count = rows * row
            yield data[index : index + rows]
        else:
            count = min(row - column, high - low)
            yield from blocks(data[index], column, column + count)
        low += count


def copy_out(data: torch.Tensor, low: int, out: torch.Tensor, *, non_blocking: bool = False) -> None:
    """Fills the flat tensor `out` from `data`, starting at element `low`."""
    at = 0
    for block in blocks(data, low, low + out.numel()):
        out[at : at + block.numel()].view(block.shape).copy_(block, non_blocking=non_blocking)
        at += block.numel()


def copy_in(data: torch.Tensor, low: int, values: torch.Tensor, *, non_blocking: bool = False) -> None:
    """Writes the flat tensor `values` into `data`, starting at element `low`."""
    at = 0
    for block in blocks(data, low, low + values.numel()):
        # An expanded dimension has one cell for all its indices, and torch refuses to write it many times.
        once = tuple(slice(1) if stride == 0 else slice(None) for stride in block.stride())
        block[once].copy_(values[at : at + block.numel()].view(block.shape)[once], non_blocking=non_blocking)
        at += block.numel()


def select(flat: torch.Tensor, span: Span, origin: int) -> torch.Tensor:
    """The elements of `span` in `flat`, whose first element is number `origin` of the tensor."""
    offset = int(flat.storage_offset()) + span.start - origin
    return flat.as_strided((span.runs, span.length), (span.stride, 1), offset)


def raw_bytes(data: torch.Tensor, low: int, count: int, dtype: torch.dtype) -> torch.Tensor | None:
    """The elements' own memory as bytes, if it is CPU memory and already as a file would hold it."""
    is_lazy = data.is_conj() or data.is_neg()
    is_plain_memory = data.is_cpu and data.is_contiguous() and not is_lazy
    if data.dtype != dtype or not is_plain_memory:
        return None
    return data.as_strided((count,), (1,), int(data.storage_offset()) + low).view(torch.uint8)


def memory(data: torch.Tensor) -> memoryview:
    """Exposes a byte tensor in CPU memory to system calls."""
    return data.numpy().data


def read(tensor: TensorSpec, low: int, high: int) -> torch.Tensor:
    """Copies elements [low, high) to CPU memory. What this rank does not hold is zero."""
    out = torch.zeros((high - low) * tensor.dtype.itemsize, dtype=torch.uint8, device="cpu").view(tensor.dtype)
    for piece in tensor.pieces:
        for span, before in piece.span.clip(low, high):
            target = select(out, span, low)
            packed = target.view(-1) if span.runs == 1 else out.new_empty(span.size)
            copy_out(piece.data, before, packed)
            if span.runs > 1:
                target.copy_(packed.view(target.shape))
    return out


def for_pieces(tensor: TensorSpec, values: torch.Tensor) -> Iterator[tuple[Piece, torch.Tensor]]:
    """Each of this rank's pieces, with its own elements of the whole tensor's `values`, flat."""
    flat = values.contiguous().view(-1)
    return ((piece, select(flat, piece.span, 0).reshape(-1)) for piece in tensor.pieces)


def write(tensor: TensorSpec, values: torch.Tensor) -> None:
    """Fills this rank's pieces from the whole tensor's `values`."""
    for piece, own in for_pieces(tensor, values):
        copy_in(piece.data, 0, own)


def chunks(tensor: TensorSpec) -> Iterator[tuple[int, int]]:
    step = CHUNK // tensor.dtype.itemsize
    return ((low, min(low + step, tensor.numel)) for low in range(0, tensor.numel, step))


def same_bytes(a: TensorSpec, b: TensorSpec) -> bool:
    """Compares what this rank holds of two tensors bit for bit, so that NaN equals NaN and 0 is not -0."""
    if (a.dtype, a.shape, a.sharding) != (b.dtype, b.shape, b.sharding):
        return False
    return all(
        torch.equal(read(a, low, high).view(torch.uint8), read(b, low, high).view(torch.uint8))
        for low, high in chunks(a)
        if any(piece.span.start < high and piece.span.stop > low for piece in a.pieces)
    )
