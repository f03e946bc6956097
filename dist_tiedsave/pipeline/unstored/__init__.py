"""Gives values to what a load does not fill: non-persistent buffers, and the weights that the files lack.

A model that was built with its values keeps them. This is for one that was built on the meta device, where such
tensors hold garbage: in memory that the load has given, or that the script gave with `to_empty()`.
"""

from dist_tiedsave.pipeline.unstored.completion import complete_unstored
from dist_tiedsave.pipeline.unstored.weights import stored_elsewhere

__all__ = ["complete_unstored", "stored_elsewhere"]
