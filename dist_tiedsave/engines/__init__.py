"""Where the bytes are. An engine only describes what this rank holds of each tensor, as live memory.

`base` has the two protocols: for engines that hold tensors, and for those that split the model over ranks. `model` and
`optimizer` ask the engines, and give the rest of the package a description that no longer depends on them.
"""
