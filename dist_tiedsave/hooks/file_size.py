"""How large a model stock save_pretrained writes as one file."""

from __future__ import annotations

import inspect

from dist_tiedsave.core.options import ANY_SIZE, parse_size
from dist_tiedsave.hooks.overrides import stock_method


def stock_file_size(model: object) -> int:
    """For a model of transformers, PEFT, diffusers or sentence-transformers."""
    parameter = inspect.signature(stock_method(model)).parameters.get("max_shard_size")
    return parse_size(parameter.default) if parameter else ANY_SIZE
