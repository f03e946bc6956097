"""Where ranks hold different plain tensors, no rank's share is ever committed as the model."""

import sys
import types

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.support import engines
from tests.support.models import SMALL, assert_same, llama, randomized, stock_model, weights
from tests.support.ranks import run

needs_sizes = pytest.mark.skipif(not at_least("transformers", "5.17"), reason="DistributedConfig has no sizes yet")


def distributed(cls, folder, **sizes):
    from transformers.distributed import DistributedConfig

    dist.init_process_group("gloo")
    return cls.from_pretrained(folder, distributed_config=DistributedConfig(**sizes))


def assert_refused(model, folder, kind):
    with pytest.raises(dts.UnsupportedError, match=f"runs under .*{kind}.*cannot be exported"):
        dts.save_model(model, folder, timeout=20)
    if dist.get_rank() == 0:
        with pytest.raises(dts.UnsupportedError, match=f"runs under .*{kind}.*only this rank's share"):
            dts.save_model(model, folder, state_dict=model.state_dict())


@needs_sizes
def test_local_params_tensor_parallelism_is_exact(tmp_path):
    cls = transformers.GraniteSWAForCausalLM
    config = cls.config_class(**SMALL | {"vocab_size": 38, "intermediate_size": 24}, num_key_value_heads=2)
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    if "local_params" not in config.base_model_tp_plan.values():
        assert not at_least("transformers", "5.27")
        pytest.skip("this release of transformers does not use that style for this model")
    first, second = (randomized(cls(config), seed) for seed in (0, 1))
    first.save_pretrained(tmp_path / "in")
    second.save_pretrained(tmp_path / "other")

    def work(rank):
        model = distributed(cls, tmp_path / "in", tp_size=2)
        model(input_ids=torch.arange(4)[None])
        dts.save_model(model, tmp_path / "out")
        dts.load_model(model, tmp_path / "other")
        return engines.gathered(model)

    assert_same(run(work)[0], weights(second))
    assert_same(weights(stock_model(cls, tmp_path / "out")), weights(first))


def test_other_plain_shares_are_refused_by_name(tmp_path):
    def work(rank):
        from torch.distributed.pipelining import PipelineStage

        dist.init_process_group("gloo")
        layers, bystander = nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4)
        stage = PipelineStage(layers, rank, 2, torch.device("cpu"))
        for model in (stage.submod, nn.ModuleDict({"layers": layers})):
            assert_refused(model, tmp_path / "refused", "torch's pipeline parallelism")
        dts.save_model(bystander, tmp_path / "bystander")

        # As the 5.x releases of transformers that split plain tensors leave a model.
        model = llama()
        model._tp_size = 2
        assert_refused(model, tmp_path / "refused", "tensor parallelism with local tensors")

        # As Megatron and DeepSpeed's tp_model_init mark a layer.
        marked = nn.Linear(4, 4)
        marked.weight.tensor_model_parallel = True
        assert_refused(marked, tmp_path / "refused", "tensor parallelism with plain tensors")

        own = nn.Linear(4, 4)
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(own, ["bias"])
        with pytest.raises(dts.UnsupportedError, match="DDP with trained parameters that it is told to ignore"):
            dts.save_model(nn.parallel.DistributedDataParallel(own), tmp_path / "refused")

    run(work)
    assert [path.name for path in tmp_path.iterdir()] == ["bystander"]


def test_what_deepspeed_does_not_describe_is_refused_by_name(tmp_path):
    def work(rank):
        from deepspeed.moe.layer import MoE

        deepspeed.init_distributed("gloo")
        experts = MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)
        assert_refused(experts, tmp_path / "out", "expert parallelism with no engine yet")

        layers = deepspeed.PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2, loss_fn=torch.dist)
        layers.register_load_state_dict_pre_hook(lambda *_: None)
        assert_refused(layers, tmp_path / "out", "pipeline parallelism with load code of its own")

        model, config = llama(intermediate_size=24), engines.zero_config(0, tensor_parallel={"autotp_size": 2})
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
        # As the releases leave it that have no affine maps.
        vars(model.model.layers[1].mlp.up_proj.weight).pop("ds_autotp_universal_checkpoint_meta", None)
        for target in (engine, model):
            assert_refused(target, tmp_path / "out", "tensor parallelism")

    run(work)
    assert not list(tmp_path.iterdir())


def test_an_engine_that_upstream_has_renamed_is_not_taken_for_absent(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed.runtime.engine", types.ModuleType("deepspeed.runtime.engine"))
    with pytest.raises(dts.UnsupportedError, match=r"deepspeed \S+ has no deepspeed\.runtime\.engine\.DeepSpeedEngine"):
        dts.save_model(nn.Linear(1, 1), tmp_path)


def test_flattened_parameters_whose_wrapper_is_gone_are_refused(tmp_path):
    def work(rank):
        dist.init_process_group("gloo")
        layer = nn.Linear(3, 3)
        wrapper = FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=True)
        wrapper._fsdp_wrapped_module = nn.Identity()
        with pytest.raises(dts.UnsupportedError, match="its wrapper cannot be found"):
            dts.save_model(layer, tmp_path)

    run(work)
