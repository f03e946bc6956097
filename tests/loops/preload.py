"""What the sweep's fork server imports, so that a job starts with a fork."""

from tests.support import heap, warm_up  # noqa: F401

with heap.hiding_new_objects():
    from tests.loops import rank  # noqa: F401
