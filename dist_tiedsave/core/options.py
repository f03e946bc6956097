"""The options of a save, checked once where they come in."""

from __future__ import annotations

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from dist_tiedsave.core.errors import UsageError

if TYPE_CHECKING:
    import torch


class DefaultTimeout(float):
    """A timeout that the user did not choose. It can be told from `timeout=300`, and is a plain number otherwise."""


class DefaultShardSize(str):
    """A max_shard_size that the user did not choose."""


DEFAULT_SHARD_SIZE = DefaultShardSize("2GB")
# The value of `one_file_up_to` where stock code never splits a model.
ANY_SIZE = 1 << 62
# Half of NCCL's own limit, so that our message comes before its watchdog ends the job.
DEFAULT_TIMEOUT = DefaultTimeout(300.0)


def parse_size(size: int | str) -> int:
    """Bytes in `500MB`, `2 GiB`, `5gb` or an int."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|b)?\s*", str(size), re.IGNORECASE)
    if found:
        number, unit, binary = found.groups()
        power = "kmgt".index(unit.lower()) + 1 if unit else 0
        if nbytes := int(Decimal(number) * (1024 if binary else 1000) ** power):
            return nbytes
    raise UsageError(f'max_shard_size={size!r} is not a size. Give a number of bytes, or text such as "2GB".')


@dataclass(frozen=True)
class Options:
    max_shard_size: int | str = DEFAULT_SHARD_SIZE
    ties: str = "once"
    writers: int | str = "auto"
    trainable_only: bool = False
    timeout: float = DEFAULT_TIMEOUT
    progress: bool | None = None
    dtype: torch.dtype | None = None
    # The save stands in for one whose model.safetensors stock code or the script may read, by the names in memory.
    for_stock_loader: bool = False
    # Arguments of the stock save_pretrained methods, under their stock names.
    variant: str | None = None
    save_original_format: bool = True
    save_peft_format: bool = True
    selected_adapters: tuple[str, ...] | None = None
    save_embedding_layers: bool | str = "auto"
    # Only for an export: a PEFT model is written with its active adapters merged.
    merge: bool = False
    # Stock code would write a model of this many bytes as one file, which other code may open by its name.
    one_file_up_to: int = 0
    # Begins the name of the hidden folder in which a new checkpoint is staged.
    staging_prefix: str = "."

    def __post_init__(self) -> None:
        parse_size(self.max_shard_size)
        if self.ties not in ("once", "copy"):
            raise UsageError(f'ties={self.ties!r} is not known. Use "once" or "copy".')
        if self.writers != "auto" and (type(self.writers) is not int or self.writers < 1):
            raise UsageError(f'writers={self.writers!r} is not known. Use "auto" or a number of ranks, 1 or more.')
        if type(self.timeout) not in (int, float, DefaultTimeout) or not self.timeout > 0:
            raise UsageError(f"timeout={self.timeout!r} is not a positive number of seconds.")
        if self.dtype is not None and not getattr(self.dtype, "is_floating_point", False):
            raise UsageError(f"dtype={self.dtype!r} is not a floating-point torch.dtype, such as torch.bfloat16.")
        if type(self.merge) is not bool:
            raise UsageError(
                f"merge={self.merge!r} is not True or False. To choose an adapter, call set_adapter first."
            )
        if self.merge and self.trainable_only:
            raise UsageError("merge=True writes the whole model, and trainable_only=True a part. Leave one out.")
        if self.variant is not None and not re.fullmatch(r"[\w.-]+", self.variant):
            raise UsageError(f"variant={self.variant!r} cannot be part of a file name. Use letters and digits.")

    def wants_one_file(self, model_bytes: int) -> bool:
        return isinstance(self.max_shard_size, DefaultShardSize) and model_bytes <= self.one_file_up_to

    def shared(self) -> dict[str, Any]:
        """The options on which all ranks must agree."""
        own = {"timeout", "progress", "one_file_up_to", "staging_prefix"}
        values = {**vars(self), "max_shard_size": parse_size(self.max_shard_size)}
        return {f"option {name}": repr(value) for name, value in values.items() if name not in own}
