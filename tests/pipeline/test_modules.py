"""save_model and load_model on ordinary modules, in one process."""

import threading

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import dist_tiedsave as dts
from tests.pipeline.test_files import views_of
from tests.support.models import TiedNet, assert_same, digests, llama, randomized, stock_read, weights


def reloaded(build, folder, **options):
    source, target = randomized(build(), 1), randomized(build(), 2)
    dts.save_model(source, folder, **options)
    dts.load_model(target, folder)
    assert_same(weights(target), weights(source))
    return target


def test_the_embedding_is_the_name_that_is_kept(tmp_path):
    report = dts.save_model(TiedNet(), tmp_path)
    assert report.ties == {"decoder.weight": "embed.weight"}
    assert report.bytes == sum(value.nbytes for value in stock_read(tmp_path).values()) == 4 * (37 * 7 + 56)
    assert sorted(report.files) == sorted(path.name for path in tmp_path.iterdir())
    safetensors.torch.load_model(TiedNet(), tmp_path / "model.safetensors")


def test_parameter_lists_shared_between_layers_are_stored_once(tmp_path):
    def build():
        shared = [nn.Parameter(torch.zeros(3)) for _ in range(2)]
        return nn.ModuleDict({"a": nn.ParameterList(shared), "b": nn.ParameterList(reversed(shared))})

    target = reloaded(build, tmp_path)
    assert sorted(stock_read(tmp_path)) == ["a.0", "a.1"] and target["a"][0] is target["b"][1]


def test_loading_in_place_keeps_views_shared(tmp_path):
    def build():
        return nn.ParameterDict({name.replace(" ", "_"): view for name, view in views_of(torch.zeros(6, 6)).items()})

    target = reloaded(build, tmp_path)
    assert stock_read(tmp_path).keys() == target.keys()
    assert target["rows"].data_ptr() == target["base"][1].data_ptr()


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_weights_packed_in_one_buffer(tmp_path, kind):
    def build():
        model = kind(3, 5, num_layers=2)
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
        assert len({param.untyped_storage().data_ptr() for param in model.parameters()}) == 1
        return model

    reloaded(build, tmp_path)
    assert len(stock_read(tmp_path)) == 8


def test_q_k_and_v_cut_from_one_matrix(tmp_path):
    reloaded(lambda: nn.ParameterDict(dict(zip("qkv", torch.zeros(4, 12).chunk(3, dim=1), strict=True))), tmp_path)


def test_frozen_parameters_and_persistent_buffers_are_saved(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    model.register_buffer("expanded", torch.arange(2.0).expand(3, 2))
    model(torch.randn(4, 2))
    dts.save_model(model, tmp_path, dtype=torch.float16)
    expected = {
        name: value.half() if name.endswith(("weight", "bias")) else value for name, value in weights(model).items()
    }
    assert_same(stock_read(tmp_path), expected)
    assert "scratch" not in expected
    dts.load_model(model, tmp_path)
    assert_same(weights(model), expected, torch.float32)


def test_trainable_only_leaves_out_the_frozen_and_the_config(tmp_path):
    source, target = llama(1), llama(2)
    for model in (source, target):
        model.model.layers.requires_grad_(False)
    dts.save_model(source, tmp_path, trainable_only=True)
    assert sorted(stock_read(tmp_path)) == ["model.embed_tokens.weight", "model.norm.weight"]
    assert not (tmp_path / "config.json").exists()
    dts.load_model(target, tmp_path)
    assert_same(weights(target), weights(source) | {n: v for n, v in weights(llama(2)).items() if ".layers." in n})
    with pytest.raises(dts.MismatchError, match=r"Missing: model\.layers\.0"):
        dts.load_model(llama(), tmp_path)


@pytest.mark.parametrize("wrap", [torch.compile, checkpoint_wrapper])
def test_wrappers_leave_no_trace_in_names(tmp_path, wrap):
    dts.save_model(llama(), tmp_path / "bare")
    model = llama()
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = wrap(layer)
    dts.save_model(wrap(model), tmp_path / "wrapped")
    dts.save_model(wrap(model), tmp_path / "dict", state_dict=wrap(model).state_dict())
    assert digests(tmp_path / "wrapped") == digests(tmp_path / "dict") == digests(tmp_path / "bare")


def test_a_layer_that_is_really_called_module_keeps_its_name(tmp_path):
    reloaded(lambda: nn.DataParallel(nn.ModuleDict({"module": nn.Linear(1, 1)})), tmp_path)
    assert sorted(stock_read(tmp_path)) == ["module.bias", "module.weight"]


def test_state_dict_of_clones_is_tied_by_name_and_checked_by_bytes(tmp_path):
    model = TiedNet()
    clones = weights(model)
    before = dict(clones)
    assert dts.save_model(model, tmp_path, state_dict=clones).ties == {"decoder.weight": "embed.weight"}
    assert clones.keys() == before.keys() and all(clones[name] is before[name] for name in clones)
    clones["decoder.weight"][-1, -1] += 1
    assert dts.save_model(model, tmp_path, state_dict=clones).ties == {}
    assert_same(stock_read(tmp_path), clones)
    with pytest.raises(dts.MismatchError, match=r"decoder.weight and embed.weight differ"):
        dts.load_model(model, tmp_path)
    assert_same(weights(model), weights(TiedNet()))


@pytest.mark.parametrize("value", [torch.empty(0), torch.empty(7, device="meta")])
def test_state_dict_without_values_is_refused(tmp_path, value):
    with pytest.raises(dts.UnsupportedError, match=r"mix\.bias"):
        dts.save_model(TiedNet(), tmp_path / "out", state_dict=weights(TiedNet()) | {"mix.bias": value})
    assert not list(tmp_path.iterdir())


class WithExtra(nn.Linear):
    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_is_exact_if_a_tensor_and_refused_if_not(tmp_path):
    source, target = WithExtra(1, 1), WithExtra(1, 1)
    source.extra, target.extra = torch.arange(5), torch.empty(0)
    dts.save_model(source, tmp_path)
    dts.load_model(target, tmp_path)
    assert target.extra.tolist() == [0, 1, 2, 3, 4]
    source.extra = {"calls": 1}
    with pytest.raises(dts.UnsupportedError, match="_extra_state is a dict"):
        dts.save_model(source, tmp_path)


class FourBit(nn.Module):
    """Keeps its scales as bitsandbytes does: on the parameter, and added to the state dict by hand."""

    def __init__(self, fill):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4,), fill, dtype=torch.bfloat16), requires_grad=False)
        self.weight.quant_state = torch.full((2,), fill + 0.1)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight.absmax"] = self.weight.quant_state


def test_a_packed_layer_keeps_its_scales_and_is_never_cast(tmp_path):
    dts.save_model(FourBit(1), tmp_path, dtype=torch.float16)
    assert_same(stock_read(tmp_path), weights(FourBit(1)))
    target = FourBit(2)
    dts.load_model(target, tmp_path)
    assert_same(weights(target), weights(FourBit(1)))


def test_a_state_dict_entry_that_cannot_be_loaded_back_is_not_silent(tmp_path):
    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda m, d, *_: d.update(weight=m.weight * 2))
    dts.save_model(model, tmp_path)
    with pytest.raises(dts.UnsupportedError, match="weight is made by the model's state_dict"):
        dts.load_model(model, tmp_path)


def test_two_threads_save_at_once(tmp_path):
    saved = [llama(seed) for seed in range(2)]
    threads = [
        threading.Thread(
            target=lambda i=i: [dts.save_model(saved[i], tmp_path / name) for name in (str(i), "both") * 3]
        )
        for i in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(2):
        target = llama(9)
        dts.load_model(target, tmp_path / str(seed))
        assert_same(weights(target), weights(llama(seed)))
    assert digests(tmp_path / "both") in (digests(tmp_path / "0"), digests(tmp_path / "1"))


@pytest.mark.parametrize("as_path", [str, lambda path: path])
def test_paths_with_spaces_and_accents(tmp_path, as_path):
    reloaded(TiedNet, as_path(tmp_path / "modèle final" / "époque 1"), max_shard_size="0.5KB")


def test_a_model_that_does_not_fit_is_refused_whole(tmp_path):
    dts.save_model(
        nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2, bias=False), "c": nn.Linear(2, 2)}), tmp_path
    )
    target = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    wrong = nn.ModuleDict({"a": nn.Linear(3, 2), "b": nn.Linear(2, 2)})
    before = weights(wrong)
    with pytest.raises(dts.MismatchError, match=r"Missing: b.bias. Unexpected: c.bias, c.weight. Misshapen: a.weight"):
        dts.load_model(wrong, tmp_path)
    assert_same(weights(wrong), before)
    assert dts.load_model(target, tmp_path, strict=False) == (["b.bias"], ["c.bias", "c.weight"])
    assert torch.equal(target["a"].weight, stock_read(tmp_path)["a.weight"])


def test_loads_a_file_that_stock_safetensors_wrote(tmp_path):
    safetensors.torch.save_model(TiedNet(1), tmp_path / "net.safetensors")
    target = TiedNet(2).double()
    dts.load_model(target, tmp_path / "net.safetensors")
    assert_same(weights(target), weights(TiedNet(1)), torch.double)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no fp4")
def test_fp4_weights_are_exact_and_never_cast(tmp_path):
    def build(start, dtype=torch.float4_e2m1fn_x2):
        packed = torch.arange(start, start + 6, dtype=torch.uint8).view(2, 3).view(dtype)
        return nn.ParameterDict({"packed": nn.Parameter(packed, requires_grad=False)})

    dts.save_model(build(1), tmp_path, dtype=torch.float16)
    assert_same(stock_read(tmp_path), build(1).state_dict())
    target = build(9)
    dts.load_model(target, tmp_path)
    assert_same(target.state_dict(), build(1).state_dict())
    with pytest.raises(dts.MismatchError, match="packed is float4_e2m1fn_x2 there and uint8 here"):
        dts.load_model(build(9, torch.uint8), tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_a_valid_folder_in_another_format_is_not_called_damaged(tmp_path):
    state = TiedNet(1).state_dict()
    for name in ("pickle", "named", "adapter", "empty"):
        (tmp_path / name).mkdir()
    torch.save(state, tmp_path / "pickle" / "pytorch_model.bin")
    torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path / "dcp")
    safetensors.torch.save_model(TiedNet(1), tmp_path / "named" / "net.safetensors")
    safetensors.torch.save_model(TiedNet(1), tmp_path / "adapter" / "adapter_model.safetensors")
    for name in ("pickle", "pickle/pytorch_model.bin", "dcp"):
        model = TiedNet()
        dts.load_model(model, tmp_path / name)
        assert_same(model.state_dict(), state)
    for name, error, message in (
        ("named", dts.UsageError, "it has net.safetensors. Give the path of the file"),
        ("adapter", dts.MismatchError, "holds a PEFT adapter"),
        ("empty", dts.DamagedError, "nor weights in another format"),
    ):
        with pytest.raises(error, match=message):
            dts.load_model(TiedNet(), tmp_path / name)


def test_progress_bar_and_log(tmp_path, capsys, caplog):
    caplog.set_level("INFO", "dist_tiedsave")
    dts.save_model(TiedNet(), tmp_path / "quiet")
    assert capsys.readouterr() == ("", "") and "Saved" in caplog.text
    dts.save_model(TiedNet(), tmp_path / "loud", progress=True)
    assert "Saving loud: 100%" in capsys.readouterr().err
