"""save_file and load_file, with any sharing. The reference reader judges every file."""

import inspect
import os
import stat

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from dist_tiedsave.core.stored import CHUNK, DTYPES, FP4, dtype_name
from tests.support.models import assert_same

# The dtypes that both this torch and the reference reader have.
READABLE = [dtype for dtype in safetensors.torch._SIZE if dtype is not None]
needs_complex = pytest.mark.skipif(torch.complex64 not in READABLE, reason="this safetensors has no complex dtype")
needs_fp4 = pytest.mark.skipif(not hasattr(torch, FP4), reason="this torch has no fp4")


def round_trip(tensors, path, **options):
    dts.save_file(tensors, path, **options)
    loaded, stock = dts.load_file(path), safetensors.torch.load_file(path)
    assert_same(loaded, tensors)
    assert_same(stock, {name: tensors[name] for name in stock})
    return loaded, stock


def views_of(base):
    return {
        "base": base,
        "rows": base[1:3],
        "overlapping rows": base[2:5],
        "columns": base[:, 2:4],
        "even": base.view(-1)[::2],
        "odd": base.view(-1)[1::2],
        "transposed": base.T,
        "equal but apart": base.clone(),
    }


def test_views_of_one_storage_are_all_kept(tmp_path):
    tensors = views_of(torch.randn(6, 6))
    _, stock = round_trip(tensors, tmp_path / "x.safetensors")
    assert stock.keys() == tensors.keys()


def test_an_alias_is_stored_once_under_the_first_name(tmp_path):
    base = torch.randn(3, 2)
    tensors = {"z": base, "a": base.detach(), "m": base[:]}
    loaded, stock = round_trip(tensors, tmp_path / "x.safetensors", metadata={"note": "é"})
    assert list(stock) == ["z"] and loaded["a"] is loaded["z"] is loaded["m"]
    assert safetensors.safe_open(tmp_path / "x.safetensors", "pt").metadata()["note"] == "é"
    assert round_trip(tensors, tmp_path / "x.safetensors", ties="copy")[1].keys() == tensors.keys()


def test_only_a_views_own_bytes_are_written(tmp_path):
    round_trip({"view": torch.zeros(1000, 1000)[:2, :2]}, tmp_path / "x.safetensors")
    assert (tmp_path / "x.safetensors").stat().st_size < 200


@needs_complex
def test_lazily_conjugated_and_negated_tensors_are_exact(tmp_path):
    z = torch.randn(3, 2, dtype=torch.complex64)
    tensors = {"z": z, "conjugated": z.conj(), "negated": z.conj().imag, "imaginary": z.imag}
    assert round_trip(tensors, tmp_path / "x.safetensors")[1].keys() == tensors.keys()


def test_unusual_tensors_are_exact(tmp_path):
    tensors = {
        "empty": torch.empty(0, 3),
        "also empty": torch.empty(0, 3),
        "scalar": torch.tensor(2.5),
        "expanded": torch.randn(1, 3).expand(4, 3),
        "nan": torch.tensor([float("nan"), -0.0]),
        "tracked": torch.randn(2, requires_grad=True) * 2,
        "one column": torch.randn(3, 4)[:1, 2],
        **{str(dtype): torch.arange(1, 6).to(dtype) for dtype in READABLE if dtype_name(dtype) != FP4},
    }
    assert round_trip(tensors, tmp_path / "x.safetensors")[1].keys() == tensors.keys()
    assert round_trip({}, tmp_path / "none.safetensors") == ({}, {})


def test_every_dtype_of_safetensors_goes_both_ways(tmp_path):
    raw = (torch.arange(48, dtype=torch.uint8) % 2).view(3, 16)
    tensors = {dtype_name(dtype): raw.clone().view(dtype) for dtype in READABLE}
    if at_least("safetensors", "0.8"):
        assert tensors.keys() == {name for name in DTYPES if hasattr(torch, name)}
    safetensors.torch.save_file(tensors, tmp_path / "stock.safetensors")
    assert_same(dts.load_file(tmp_path / "stock.safetensors"), tensors)
    round_trip(tensors | {"turned": tensors.get(FP4, raw).T}, tmp_path / "ours.safetensors")


@pytest.mark.parametrize("name", ["save_file", "load_file"])
def test_the_arguments_of_safetensors_are_ours_too(name):
    ours, stock = (inspect.signature(getattr(home, name)).parameters for home in (dts, safetensors.torch))
    assert list(ours)[: len(stock)] == list(stock)
    for key, parameter in stock.items():
        assert ours[key].kind == parameter.kind and ours[key].default == parameter.default


def test_the_file_is_named_by_filename_as_in_safetensors(tmp_path):
    tensors, file = {"a": torch.arange(3.0)}, tmp_path / "x.safetensors"
    dts.save_file(tensors=tensors, filename=file, metadata={"a": "b"})
    assert_same(dts.load_file(filename=file, device="cpu"), tensors)
    with pytest.raises(TypeError, match="unexpected keyword argument 'path'"):
        dts.save_file(tensors, path=file)
    with pytest.raises(TypeError, match="unexpected keyword argument 'path'"):
        dts.load_file(path=file)


@pytest.mark.skipif(not at_least("safetensors", "0.8"), reason="this safetensors has no backends")
def test_the_backend_is_passed_to_safetensors(tmp_path):
    tensors, file = {"a": torch.arange(3.0)}, tmp_path / "x.safetensors"
    dts.save_file(tensors, file)
    assert_same(dts.load_file(file, backend="pread"), tensors)
    with pytest.raises(dts.TiedSaveError, match='backend "x" is invalid'):
        dts.load_file(file, backend="x")


def test_a_strided_tensor_of_several_chunks(tmp_path):
    large = torch.arange(3 * CHUNK // 4 + 21, dtype=torch.int32)
    round_trip({"turned": large[: 7 * 11 * 81_700].view(7, -1, 11).permute(2, 0, 1), "flat": large}, tmp_path / "x")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])), "MaskedTensor"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: torch.ones(2, dtype=torch.complex128), "complex128"),
        pytest.param(
            lambda: torch.tensor(1, dtype=torch.uint8).view(getattr(torch, FP4)), "fp4 scalar", marks=needs_fp4
        ),
        (lambda: {"scale": 1}, "is a dict"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_exact_is_refused_by_name(tmp_path, value, cause):
    with pytest.raises(dts.UnsupportedError, match=f"odd.one .*{cause}"):
        dts.save_file({"fine": torch.ones(2), "odd.one": value()}, tmp_path / "x.safetensors")
    assert not list(tmp_path.iterdir())


def test_files_respect_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        dts.save_file({"a": torch.ones(1)}, tmp_path / "x.safetensors")
        dts.save_model(torch.nn.Linear(1, 1), tmp_path / "model")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()} == {0o640}


@st.composite
def random_view(draw, bases):
    view = draw(st.sampled_from(bases))
    for _ in range(draw(st.integers(0, 3))):
        if view.ndim:
            dim = draw(st.integers(0, view.ndim - 1))
            cut = slice(draw(st.integers(0, 2)), draw(st.integers(1, 5)), draw(st.integers(1, 2)))
            options = [
                view[(slice(None),) * dim + (cut,)],
                view.transpose(0, dim),
                view.conj(),
                view[None].expand(2, *view.shape),
            ]
            view = draw(st.sampled_from(options + ([view.select(dim, 0)] if view.shape[dim] else [])))
    return view


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.data())
def test_random_views_and_ties_survive(tmp_path_factory, data):
    bases = [torch.arange(60).view(3, 4, 5).to(dtype) for dtype in (torch.float16, torch.int64, torch.uint8)]
    if torch.complex64 in READABLE:
        bases.append(torch.complex(bases[0].float(), bases[0].float() + 1))
    views = data.draw(st.lists(random_view(bases), min_size=1, max_size=5))
    tensors = {f"t{i}": view for i, view in enumerate(data.draw(st.lists(st.sampled_from(views), max_size=8)))}
    loaded, _ = round_trip(tensors, tmp_path_factory.getbasetemp() / "random.safetensors")
    for a in tensors:
        assert all(loaded[a] is loaded[b] for b in tensors if tensors[a] is tensors[b])
