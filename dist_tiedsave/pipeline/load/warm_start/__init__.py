"""Gives values to what a load does not fill: non-persistent buffers, and the weights that the files lack.

A model that was built with its values keeps them. This is for one that was built on the meta device, where such
tensors hold garbage: in memory that the load has given, or that the script gave with `to_empty()`.
"""

from dist_tiedsave.pipeline.load.warm_start.completion import initialize_missing
from dist_tiedsave.pipeline.load.warm_start.weights import stored_elsewhere

__all__ = ["initialize_missing", "stored_elsewhere"]
