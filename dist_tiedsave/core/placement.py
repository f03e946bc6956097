"""Which ranks hold a tensor's values. Every described tensor has exactly one placement.

| placement                  | the values are                            | for example                      |
|----------------------------|-------------------------------------------|----------------------------------|
| `Replicated`               | whole on every rank                       | one process, DDP, ZeRO 0 to 2    |
| `Sharded`, with `Striped`  | in equal stripes of a flat buffer         | ZeRO-3, FSDP1, FSDP2             |
| `Sharded`, with `Grid`     | in blocks, cut along some dimensions      | tensor parallelism with DTensors |
| `Share`                    | on ranks that this one does not know yet  | pipelines, AutoTP, experts       |
| `Sharded`, with `Nested`   | in the shares that a save has joined      | the same                         |
| `Unrecognised`             | out of reach, so a save or load refuses   | Megatron's layers, NVMe offload  |

A new kind is one more member of `Placement`. mypy then points at `plan.check`, which has to say when it is valid.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.sharding import ShardIndex, Sharding
from dist_tiedsave.core.slices import Slice


@dataclass(frozen=True)
class Replicated:
    """Every rank holds the whole tensor, so rank 0 can supply it for all."""


@dataclass(frozen=True)
class Sharded:
    """The tensor is split into numbered parts by `sharding`, and `index` tells which of them this rank holds."""

    sharding: Sharding
    index: ShardIndex


@dataclass(frozen=True)
class Share:
    """This rank's slices of a tensor, each with its part if it is sharded. That is enough to fill it.

    To write it, the ranks first have to tell one another of their shares: see `pipeline/joining.py`.
    """

    slices: tuple[tuple[Slice, ShardIndex | None], ...] = ()
    may_differ: bool = False


@dataclass(frozen=True)
class Unrecognised:
    """No engine can say where the values are. That is an error only if the tensor is to be written or filled."""

    # The rest of a sentence that starts with the tensor's name, with no full stop.
    cause: str
    remedy: str | None = None
    # Set where the ranks are known to share the tensor. They then have to meet, or only one would see the refusal.
    within: Sharded | None = None

    def refuse(self, name: str) -> NoReturn:
        raise UnsupportedError(f"{name} {self.cause}.", remedy=self.remedy)


Placement = Replicated | Sharded | Share | Unrecognised

REPLICATED = Replicated()
