"""The accessors of torch and of Accelerate's offload, each against what the library's public interface shows."""

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from dist_tiedsave.compat import dtensor, fsdp1, modules, offload, parallel, tensors
from tests.support.models import TiedNet, assert_same, weights
from tests.support.ranks import run
from tests.support.training import batch


def test_the_tables_of_a_module_hold_what_was_registered():
    def hook(*_):
        pass

    norm = nn.BatchNorm1d(2)
    assert modules.parameters_of(norm) == dict(norm.named_parameters())
    assert modules.buffers_of(norm) == dict(norm.named_buffers())
    assert modules.children_of(nn.Sequential(norm)) == {"0": norm}
    assert modules.state_version(norm) == norm.state_dict()._metadata[""]["version"]
    for register, listed in [
        (norm.register_state_dict_pre_hook, modules.state_dict_pre_hooks),
        (norm.register_state_dict_post_hook, modules.state_dict_hooks),
        (norm.register_load_state_dict_pre_hook, modules.load_pre_hooks),
        (norm.register_load_state_dict_post_hook, modules.load_post_hooks),
    ]:
        assert listed(norm) == []
        register(hook)
        assert [modules.hook_function(found) for found in listed(norm)] == [hook]
    norm.register_forward_pre_hook(hook)
    norm.register_forward_hook(hook)
    assert [list(vars(norm)[name].values()) for name in modules.FORWARD_HOOKS] == [[hook], [hook]]
    norm.compile(backend="eager")
    assert callable(vars(norm)[modules.COMPILED_CALL])


def test_one_modules_step_of_a_load():
    layer, missing = nn.Linear(1, 1), []
    modules.load_own_tensors(layer, {"a.weight": torch.full((1, 1), 3.0)}, "a.", {}, True, missing, [], [])
    assert layer.weight.item() == 3 and missing == ["a.bias"]
    stock = layer.load_state_dict({"weight": torch.ones(1, 1), "x": torch.ones(1)}, strict=False)
    ours = modules.incompatible_keys(["bias"], ["x"])
    assert ours == stock and type(ours) is type(stock)
    assert modules.load_overrides(layer) == []
    assert modules.load_overrides(nn.BatchNorm1d(1)) == [nn.BatchNorm1d._load_from_state_dict]


def test_an_lstm_notices_new_weights():
    lstm = nn.LSTM(1, 1)
    new = modules.parameters_of(lstm)["weight_ih_l0"] = nn.Parameter(torch.ones(4, 1))
    modules.notice_new_weights(lstm)
    assert lstm._flat_weights[0] is new


@pytest.mark.parametrize("wrap", [nn.DataParallel, checkpoint_wrapper, torch.compile])
def test_a_wrapper_gives_up_its_module(wrap):
    layer = nn.Linear(1, 1)
    wrapped = wrap(layer)
    assert [kind.inside(wrapped) for kind in modules.torch_wrappers() if isinstance(wrapped, kind.classes)] == [layer]


def test_the_memory_of_tensors():
    param = nn.Parameter(torch.ones(2))
    view = tensors.plain_view(param)
    assert type(view) is torch.Tensor and view.data_ptr() == param.data_ptr()
    first, second = torch.empty(0), torch.empty(0)
    assert tensors.storage_id(first) == tensors.storage_id(first[:]) != tensors.storage_id(second)


def test_a_4_bit_weight_is_packed():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    layer = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu")
    assert tensors.is_packed(layer.weight) and not tensors.is_packed(layer.bias)


@pytest.mark.parametrize("to_disk", [False, True])
def test_offloaded_values_are_in_their_store(tmp_path, to_disk):
    model = nn.Sequential(nn.Linear(2, 3))
    expected = weights(model)
    assert offload.stores(model[0]) == []
    if to_disk:
        accelerate.disk_offload(model, str(tmp_path), torch.device("cpu"))
    else:
        accelerate.cpu_offload(model, torch.device("cpu"))
    add_hook_to_module(model[0], ModelHook(), append=True)
    (store,) = offload.stores(model[0])
    assert_same({f"0.{name}": store.values[store.prefix + name] for name in ("weight", "bias")}, expected)
    assert set(store.on_disk if to_disk else store.in_memory) == set(expected)
    if to_disk:
        assert store.folder == str(tmp_path) and store.place_on_disk("0.bias") != store.place_on_disk("0.weight")


def check_dtensor(rank):
    mesh = init_device_mesh("cpu", (2,))
    value = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
    assert dtensor.is_dtensor(value) and not dtensor.is_dtensor(value.to_local())
    assert dtensor.local_tensor(value).tolist() == [2 * rank, 2 * rank + 1]
    placements = [Replicate(), Shard(0), _StridedShard(0, split_factor=2)]
    assert [dtensor.is_cut(placement) for placement in placements] == [False, True, True]
    assert [dtensor.split_factor(placement) for placement in placements[1:]] == [1, 2]
    layer = nn.Linear(2, 2)
    assert not isinstance(layer, dtensor.fsdp2_classes())
    assert isinstance(fully_shard(layer, mesh=mesh), dtensor.fsdp2_classes())


def check_fsdp1(rank, use_orig_params):
    model, cpu = TiedNet(), torch.device("cpu")
    model.register_buffer("scale", torch.ones(1))
    expected, names = weights(model), {module: name for name, module in model.named_modules()}
    assert not fsdp1.is_managed(model.mix) and not fsdp1.is_flattened(model.mix.weight)
    precision = MixedPrecision(buffer_dtype=torch.bfloat16)
    unit = FullyShardedDataParallel(model, device_id=cpu, use_orig_params=use_orig_params, mixed_precision=precision)
    assert isinstance(unit, fsdp1.wrapper().classes) and fsdp1.wrapper().inside(unit) is model
    assert fsdp1.has_parameters(unit) and fsdp1.is_sharded(unit) and not fsdp1.has_tensor_parallelism(unit)
    assert not fsdp1.has_parameters(FullyShardedDataParallel(nn.ReLU(), device_id=cpu))
    assert fsdp1.is_managed(model.mix) and fsdp1.is_flat(fsdp1.flat_parameter(unit))
    assert all(fsdp1.is_flattened(p) if use_orig_params else fsdp1.is_flat(p) for p in unit.parameters())
    assert fsdp1.stripe_position(unit) == (rank, 2) and not fsdp1.is_gathered(unit)

    unit(**batch(0))  # with no backward pass, the root stays gathered
    assert fsdp1.is_gathered(unit) and fsdp1.buffer_dtypes(unit) == {id(model.scale): torch.float32}
    stripes = [None, None]
    dist.all_gather_object(stripes, fsdp1.local_shard(unit), group=fsdp1.process_group(unit))
    found = {"scale": torch.ones(1)}
    for member in fsdp1.members(unit):
        assert member.is_contiguous and (member.original is not None) == use_orig_params
        value = torch.cat(stripes)[member.offset :][: torch.Size(member.shape).numel()].view(member.shape)
        found |= {f"{names[owner]}.{name}": value for owner, name in [(member.module, member.name), *member.aliases]}
    assert_same(found, expected)
    fsdp1.reshard(unit)
    assert not fsdp1.is_gathered(unit)


def check_other_parallelism(rank):
    from torch.distributed.pipelining import PipelineStage
    from torch.distributed.tensor.parallel import ColwiseParallel, ddp, parallelize_module

    layer = nn.Linear(4, 4)
    stage = PipelineStage(layer, rank, 2, torch.device("cpu"))
    assert isinstance(stage, parallel.stage_classes())
    assert (parallel.stage_ranks(stage), parallel.stage_module(stage)) == (2, layer)
    assert not parallel.ignored_by_ddp(layer) and not parallel.is_split(layer.weight)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["bias"])
    assert list(parallel.ignored_by_ddp(layer)) == ["bias"]
    ddp._pre_dp_module_transform(parallelize_module(layer, init_device_mesh("cpu", (2,)), ColwiseParallel()))
    assert parallel.is_split(layer.weight)


def test_the_accessors_of_sharded_models_on_two_ranks():
    def work(rank):
        dist.init_process_group("gloo")
        check_dtensor(rank)
        check_fsdp1(rank, use_orig_params=False)
        check_fsdp1(rank, use_orig_params=True)
        check_other_parallelism(rank)

    run(work)
