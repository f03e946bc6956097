"""MiCS partitions a model within groups of ranks, and keeps a replica in each group."""

import deepspeed
import pytest
import torch

import dist_tiedsave as dts
from tests.support import engines, models
from tests.support.models import TiedNet, assert_same, weights
from tests.support.ranks import run
from tests.support.scripts import Script, adamw


@pytest.mark.skipif(not hasattr(deepspeed.zero, "MiCS_Init"), reason="this release of DeepSpeed has no MiCS")
def test_every_replica_is_loaded_and_one_is_saved(tmp_path):
    dts.save_model(TiedNet(1), tmp_path / "in")

    def work(rank):
        deepspeed.init_distributed("gloo")
        model = TiedNet()
        deepspeed.zero.MiCS_Init(model, config_dict_or_path=engines.zero_config(3, zero={"mics_shard_size": 2}))
        dts.load_model(model, tmp_path / "in")
        dts.save_model(model, tmp_path / "out")
        return {name: param.ds_tensor.clone() for name, param in model.named_parameters()}

    stripes = run(work, 4)
    for first, second in (stripes[:2], stripes[2:]):
        for name, param in TiedNet(1).named_parameters():
            assert torch.equal(torch.cat([first[name], second[name]])[: param.numel()], param.flatten()), name
    assert models.digests(tmp_path / "out") == models.digests(tmp_path / "in")


def test_a_stripe_that_does_not_fit_its_group_is_refused(tmp_path):
    dts.save_model(TiedNet(1), tmp_path)

    def work(rank):
        deepspeed.init_distributed("gloo")
        own_group = [torch.distributed.new_group([member]) for member in range(2)][rank]
        model = TiedNet()
        deepspeed.zero.Init(model, own_group, config_dict_or_path=engines.zero_config(3), dtype=torch.float32)
        for param in model.parameters():
            param.ds_process_group = torch.distributed.group.WORLD
        with pytest.raises(dts.UnsupportedError, match="partition whose size does not fit the number of ranks"):
            dts.load_model(model, tmp_path)
        stripes = {name: param.ds_tensor.view(param.ds_shape) for name, param in model.named_parameters()}
        assert_same(stripes, {name: value for name, value in weights(TiedNet()).items() if name in stripes})

    run(work)


@pytest.mark.skipif(not hasattr(deepspeed.zero, "MiCS_Init"), reason="this release of DeepSpeed has no MiCS")
def test_a_run_resumes_from_portable_state(tmp_path):
    def one_by_one(outputs, inputs, group=None, async_op=False):
        """gloo cannot coalesce."""
        for output, given in zip(outputs, inputs, strict=True):
            handle = torch.distributed.all_gather_into_tensor(output, given, group=group, async_op=True)
            handle.wait()
        return handle

    def work(rank):
        deepspeed.init_distributed("gloo")
        deepspeed.comm.all_gather_coalesced = one_by_one
        config, model = engines.zero_config(3, zero={"mics_shard_size": 2}), models.llama()
        deepspeed.zero.MiCS_Init(model, config_dict_or_path=config)
        engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)
        live, checkpointer = Script(engine, None, None), dts.Checkpointer(tmp_path, {"model": engine})
        live.train([0])
        checkpointer.save(1)
        unbroken = live.train([1, 2])
        checkpointer.resume()
        assert live.train([1, 2]) == unbroken

    run(work, 4)
    assert (tmp_path / "checkpoint-1/optimizer/groups.json").exists()
