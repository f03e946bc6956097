"""Where the bytes are. An engine only describes: what this rank holds of each tensor, as live memory.

`base` says what is asked of an engine, and `registry` lists them. `model` and `optimizer` do the asking.
"""
