"""Random partitions through the plan, with torch's own indexing as the oracle."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_tiedsave as dts
from dist_tiedsave.core.options import parse_size
from dist_tiedsave.core.placement import Sharded
from dist_tiedsave.core.plan import find_holders, make_plan
from dist_tiedsave.core.routes import RankLocation, make_routes
from dist_tiedsave.core.sharding import Cut, Grid, ShardIndex, Striped
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.core.tensors import Piece, TensorSet, TensorSpec, in_stripe
from dist_tiedsave.core.windows import windows

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
shapes = st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple)


def elements(span):
    return [span.start + run * span.stride + i for run in range(span.runs) for i in range(span.length)]


@seeded
@given(shapes, st.data())
def test_grid_parts_are_what_torch_chunk_gives(shape, data):
    cuts = data.draw(
        st.lists(st.builds(Cut, st.integers(0, len(shape) - 1), st.integers(1, 4), st.just(1)), max_size=3)
    )
    grid = Grid(shape, tuple(cuts))
    parts = [torch.arange(math.prod(shape)).view(shape)]
    for cut in cuts:
        empty = lambda part, cut=cut: [part.narrow(cut.dim, 0, 0)] * cut.ways  # noqa: E731
        parts = [chunk for part in parts for chunk in [*part.chunk(cut.ways, cut.dim), *empty(part)][: cut.ways]]
    assert grid.fault() is None
    for number, part in enumerate(parts):
        assert [e for span in grid.spans(number) for e in elements(span)] == part.flatten().tolist()
        for span, box, index in grid.blocks(number):
            assert part[box][index].flatten().tolist() == elements(span)


@seeded
@given(
    st.integers(0, 9), st.integers(1, 5), st.integers(1, 5), st.integers(0, 4), st.integers(0, 50), st.integers(0, 50)
)
def test_clipping_keeps_exactly_the_elements_in_range(start, length, runs, gap, low, count):
    span = Span(start, length, runs, length + gap if runs > 1 else 0)
    parts = list(span.clip(low, low + count))
    assert [e for part, _ in parts for e in elements(part)] == [e for e in elements(span) if low <= e < low + count]
    assert all(elements(span)[before] == part.start for part, before in parts)


@seeded
@given(st.lists(st.integers(0, 30), min_size=1, max_size=6), st.integers(1, 7), st.integers(0, 3))
def test_stripes_of_a_flat_buffer_give_back_each_tensor(sizes, ranks, padding):
    stripe = -(-sum(sizes) // ranks) + padding + 1
    flat, offset = torch.arange(stripe * ranks), 0
    for size in sizes:
        views = [in_stripe((size,), flat.chunk(ranks)[r], offset, ranks, ShardIndex("all", r)) for r in range(ranks)]
        for view in views:
            make_plan([TensorSet("model", (view,))], 100)
        assert [v for view in views for piece in view.pieces for v in piece.data.tolist()] == list(
            range(offset, offset + size)
        )
        offset += size


@seeded
@given(st.sets(st.integers(1, 39), min_size=1, max_size=6), st.data())
def test_a_gap_or_an_overlap_is_refused(cuts, data):
    edges = [0, *sorted(cuts), 40]
    spans = [Span(a, b - a) for a, b in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    tensor = TensorSpec("w", torch.float32, (5, 8), tuple(Piece(s, torch.zeros(s.size)) for s in spans))
    make_plan([TensorSet("model", (tensor,))], 100)
    victim = data.draw(st.sampled_from(tensor.pieces))
    for pieces, fault in (((*tensor.pieces, victim), "two pieces"), (set(tensor.pieces) - {victim}, "no piece")):
        with pytest.raises(dts.UnsupportedError, match=f"w with shape .*{fault}"):
            make_plan([TensorSet("model", (replace(tensor, pieces=tuple(pieces)),))], 100)


def described(name, numel, ranks, dtype=torch.float32):
    sharding = Striped(numel, ranks, -(-numel // ranks))
    pieces = tuple(Piece(span, torch.empty(0)) for span in sharding.spans(0))
    return TensorSpec(name, dtype, (numel,), pieces, Sharded(sharding, ShardIndex("all", 0)))


def test_a_part_that_no_rank_holds_is_refused():
    plan = make_plan([TensorSet("model", (described("w", 9, 3),))], 100)
    assert find_holders(plan, [(0,), (1,), (2,), (1,)]) == [{0: 0, 1: 1, 2: 2}]
    with pytest.raises(dts.UnsupportedError, match="w has 3 parts, but the ranks hold 2"):
        find_holders(plan, [(0,), (1,), (1,)])


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 3 * CHUNK), st.sampled_from([torch.uint8, torch.half, torch.double])), max_size=6)
)
def test_windows_cover_each_file_once_in_order_and_aligned(specs):
    tensors = tuple(described(f"t.{i}", numel, 2, dtype) for i, (numel, dtype) in enumerate(specs))
    for file in make_plan([TensorSet("model", tensors)], 5 * CHUNK).files:
        position = 0
        assert len(file.entries) == 1 or file.nbytes <= 5 * CHUNK
        for window in windows(file):
            assert window.progress <= CHUNK
            for entry, low, high in window.slices:
                size = entry.tensor.dtype.itemsize
                assert entry.offset + low * size == position and position % size == 0
                position += (high - low) * size
        assert position == file.nbytes


def test_only_ranks_on_the_owners_local_disk_write_beside_it():
    plan = make_plan([TensorSet("model", tuple(described(f"t.{i}", 8, 4) for i in range(4)))], 32)

    def routes(disks, sees=(True,) * 4, writers="auto"):
        places = [RankLocation("ab"[rank // 2], sees[rank], disks[rank], (rank,)) for rank in range(4)]
        return make_routes(plan, places, writers)

    nfs = routes([None] * 4)
    assert nfs.owners == (0, 2, 1, 3) and not nfs.disks
    node_local = routes(["a", "a", None, None], sees=(True, True, False, False))
    assert set(node_local.owners) == {0, 1} and node_local.writes_beside(1, 0) and not node_local.writes_beside(2, 0)
    alone = routes(["a", "a", "b", "b"], writers=1)
    assert set(alone.owners) == {0} and not alone.disks


@pytest.mark.parametrize(
    ("size", "expected"), [("500MB", 5e8), ("2 GiB", 2**31), ("5gb", 5e9), (1234, 1234), ("1.5KB", 1500), (2e9, 2e9)]
)
def test_sizes(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize(
    "option",
    [
        {"max_shard_size": "big"},
        {"max_shard_size": 0},
        {"ties": "twice"},
        {"writers": 0},
        {"timeout": -1},
        {"dtype": torch.int8},
    ],
)
def test_a_bad_option_is_named_before_anything_is_written(tmp_path, option):
    with pytest.raises(dts.UsageError, match=next(iter(option))):
        dts.save_model(torch.nn.Linear(1, 1), tmp_path / "out", **option)
    assert not list(tmp_path.iterdir())
