"""8-bit optimizer state: a code for each element, and a scale for each block of elements that follow one another.

An element is `levels[code] * scale`. Blocks are counted through whatever buffer a rank steps, so another sharding puts
their borders elsewhere. A saved parameter has a row of scales for each rank's piece of it:

    [lead, scale, scale, ..., 0]       the piece's first element is number `lead` of its block
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

LEVELS = 256
# How many elements are worked on at once. It is a multiple of every size of block.
_STEP = 1 << 20


@dataclass(frozen=True)
class Quantized:
    """Live state. All three tensors are flat."""

    codes: torch.Tensor
    scales: torch.Tensor
    levels: torch.Tensor
    block: int


class Rows(NamedTuple):
    """Where the rows of a parameter's scales lie: it began at `offset` of a stripe, and each stripe had `size`."""

    numel: int
    block: int
    size: int
    offset: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_of(self.numel - 1) + 1, 2 + -(-min(self.size, self.numel) // self.block)

    def row_of(self, element: int) -> int:
        return (element + self.offset) // self.size

    def first_element(self, row: int) -> int:
        return max(0, row * self.size - self.offset)


def row_of_scales(state: Quantized, start: int, count: int, length: int) -> torch.Tensor:
    """For the piece that is `count` elements from `start` of the live buffer."""
    row = state.scales.new_zeros(length, dtype=torch.float32)
    if count:
        own = state.scales[start // state.block : (start + count - 1) // state.block + 1]
        row[0], row[1 : 1 + len(own)] = start % state.block, own
    return row


@dataclass(frozen=True)
class SavedScales:
    rows: Rows
    # Those that a piece needs, from `first_row` on.
    table: torch.Tensor
    first_row: int
    levels: torch.Tensor

    def of_elements(self, low: int, high: int, device: torch.device) -> torch.Tensor:
        rows, parts = self.rows, []
        for row in range(rows.row_of(low), rows.row_of(high - 1) + 1):
            lead, scales = int(self.table[row - self.first_row, 0]), self.table[row - self.first_row, 1:]
            origin = rows.first_element(row) - lead
            start, stop = max(low, rows.first_element(row)) - origin, min(high, rows.first_element(row + 1)) - origin
            own = scales[start // rows.block : (stop - 1) // rows.block + 1].to(device)
            parts.append(own.repeat_interleave(rows.block)[start % rows.block :][: stop - start])
        return torch.cat(parts)


@dataclass(frozen=True)
class SavedPiece:
    """A parameter's elements from `first` on, which belong at `start` of a live buffer."""

    start: int
    first: int
    # Codes, or with no `scales` the values themselves.
    data: torch.Tensor
    scales: SavedScales | None

    def part(self, low: int, high: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The data and each element's scale, for [low, high) of the live buffer."""
        low, high = low - self.start, high - self.start
        data = self.data[low:high].to(device)
        return data, self.scales.of_elements(self.first + low, self.first + high, device) if self.scales else None

    def values(self, data: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        if self.scales is None or scales is None:
            return data.float()
        return self.scales.levels.to(data.device)[data.int()] * scales


def fill_values(target: torch.Tensor, pieces: Sequence[SavedPiece]) -> None:
    """For flat state that the optimizer does not quantize. What no piece has becomes zero."""
    target.zero_()
    for at in range(0, len(target), _STEP):
        for piece, low, high in _within(pieces, at, at + _STEP):
            target[low:high] = piece.values(*piece.part(low, high, target.device))


def fill_blocks(target: Quantized, pieces: Sequence[SavedPiece]) -> None:
    """A block whose elements had one scale keeps their codes, and so is exact. Any other is quantized again."""
    levels, block, device = target.levels, target.block, target.codes.device
    borders = (levels[1:] + levels[:-1]) / 2
    for at in range(0, len(target.codes), _STEP):
        count = min(_STEP, len(target.codes) - at)
        padded = -(-count // block) * block
        values = torch.zeros(padded, dtype=torch.float32, device=device)
        codes = torch.bucketize(values[:1], borders).to(torch.uint8).repeat(padded)
        # For the least and the greatest scale in each block. Elements that no piece has count for neither.
        lows, highs = torch.full_like(values, torch.inf), torch.full_like(values, -torch.inf)
        for piece, low, high in _within(pieces, at, at + count):
            here, (data, scales) = slice(low - at, high - at), piece.part(low, high, device)
            values[here] = piece.values(data, scales)
            if piece.scales and scales is not None and torch.equal(piece.scales.levels, levels.cpu()):
                codes[here], lows[here], highs[here] = data, scales, scales
            else:
                lows[here], highs[here] = -torch.inf, torch.inf
        block_scales = highs.view(-1, block).amax(dim=1)
        is_cut = block_scales != lows.view(-1, block).amin(dim=1)
        again = values.view(-1, block)[is_cut]
        largest = again.abs().amax(dim=1, keepdim=True)
        block_scales[is_cut] = largest.view(-1)
        codes.view(-1, block)[is_cut] = torch.bucketize(again / largest.where(largest > 0, 1), borders).to(torch.uint8)
        target.codes[at : at + count] = codes[:count]
        target.scales[at // block : (at + padded) // block] = block_scales


def _within(pieces: Sequence[SavedPiece], low: int, high: int) -> Iterator[tuple[SavedPiece, int, int]]:
    for piece in pieces:
        start, stop = max(low, piece.start), min(high, piece.start + len(piece.data))
        if start < stop:
            yield piece, start, stop
