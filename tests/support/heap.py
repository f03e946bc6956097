"""Keeps the libraries' million objects out of the garbage collector's sight."""

import contextlib
import gc

_freeze, _get_freeze_count = gc.freeze, gc.get_freeze_count


@contextlib.contextmanager
def hiding_new_objects():
    """For a block of imports. It then freezes the heap, and has the process look as if it had not.

    The package searches the heap for a bare model's engine. If it finds none in a process that has called gc.freeze(),
    it undoes the freeze, and each later search and collection walks all the libraries again. No engine is built by an
    import, so that is needless here. A test that calls gc.freeze() itself gets the real behaviour.
    """

    def real_freeze():
        gc.freeze, gc.get_freeze_count = _freeze, _get_freeze_count
        _freeze()

    gc.disable()  # imports make little garbage, and looking for it takes much of their time
    try:
        yield
    finally:
        gc.collect()
        _freeze()
        gc.freeze, gc.get_freeze_count = real_freeze, lambda: 0
        gc.enable()
