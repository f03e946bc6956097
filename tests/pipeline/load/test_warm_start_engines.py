"""Warm starts of sharded models. The oracle is the model that was built with its values."""

import copy

import deepspeed
import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel
from transformers import (
    LlamaForCausalLM,
    LlamaForSequenceClassification,
)

import dist_tiedsave as dts
from tests.support import engines, models
from tests.support.marks import sweep
from tests.support.ranks import run, warnings
from tests.support.training import batch
from tests.support.warm_starts import (
    emptied,
    loss_after_a_step,
    old_weights,
    on_meta,
    pointers,
    sharded,
    zeros,
)


def test_fsdp2():
    def work(rank):
        engines.start_process_group("fsdp2")
        reference = models.llama()
        folder, logits = reference.name_or_path, models.logits(reference)
        loss = loss_after_a_step(reference, torch.optim.SGD(reference.parameters(), lr=0.1))

        for options in ({}, {"offload_policy": CPUOffloadPolicy(pin_memory=False)}):
            model = sharded(on_meta(reference), **options)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            with pytest.raises(dts.MismatchError):
                dts.load_model(model, models.llama(intermediate_size=29).name_or_path)
            assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
            dts.load_model(model, folder)
            assert model.lm_head.weight is model.model.embed_tokens.weight
            assert model.lm_head.weight.to_local().shape[0] == (19, 18)[rank]
            assert loss_after_a_step(model, optimizer) == pytest.approx(loss, rel=1e-6)

        # The garbage differs between the ranks.
        model = emptied(sharded(on_meta(reference)), (zeros, pointers)[rank])
        dts.load_model(model, folder)
        assert torch.equal(models.logits(model), logits)
        assert not warnings

        heads = []
        for prepare in (lambda model: model, lambda model: emptied(model, (old_weights, pointers)[rank])):
            torch.manual_seed(rank)
            model = prepare(sharded(on_meta(reference, LlamaForSequenceClassification)))
            dts.load_model(model, folder, strict=False)
            heads.append(model.score.weight.full_tensor().detach())
        return heads

    torch.manual_seed(0)
    alone = on_meta(models.llama(), LlamaForSequenceClassification)
    dts.load_model(alone, models.llama().name_or_path, strict=False)
    assert all(torch.equal(head, alone.score.weight) for heads in run(work) for head in heads)


def test_accelerates_fsdp2_with_a_model_on_the_meta_device():
    def work(rank):
        accelerator = engines.start("fsdp2")
        reference = models.llama()
        model = on_meta(reference)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        dts.load_model(model, reference.name_or_path)
        assert torch.equal(models.logits(model), models.logits(reference))
        loss = loss_after_a_step(reference, torch.optim.SGD(reference.parameters(), lr=0.1))
        assert loss_after_a_step(model, optimizer) == pytest.approx(loss, rel=1e-6)

    run(work)


def test_fsdp1():
    def work(rank):
        engines.start_process_group("fsdp1")
        reference = models.llama(tied=False)

        def wrapped(cls, use_orig_params):
            def to_empty(module):
                module.to_empty(device="cpu", recurse=False)
                for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                    tensor.data.copy_(pointers(tensor))

            options = {"param_init_fn": to_empty, "use_orig_params": use_orig_params, "device_id": torch.device("cpu")}
            return FullyShardedDataParallel(on_meta(reference, cls), **options)

        for use_orig_params in (True, False):
            model = wrapped(LlamaForCausalLM, use_orig_params)
            dts.load_model(model, reference.name_or_path)
            ids = torch.arange(3, 11)[None]
            assert torch.equal(model(input_ids=ids).logits, models.logits(reference))
        assert not warnings

        model = wrapped(LlamaForSequenceClassification, False)
        dts.load_model(model, reference.name_or_path, strict=False)
        assert 0.01 < engines.gathered(model)["score.weight"].std() < 0.04

    run(work)


@pytest.mark.parametrize("precision", [sweep("no"), "bf16"])
def test_zero_init(precision):
    def work(rank):
        engines.start_process_group("zero3")
        config = engines.zero_config(3, precision)
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        folder = models.llama().name_or_path
        reference = LlamaForCausalLM.from_pretrained(folder, dtype=dtype)

        def start(model):
            return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]

        def two_losses(engine):
            losses = []
            for step in range(2):
                losses.append(engine(**batch(step)).loss)
                engine.backward(losses[-1])
                engine.step()
            return [loss.item() for loss in losses]

        expected = two_losses(start(copy.deepcopy(reference)))
        for is_started in (False, True):
            with deepspeed.zero.Init(config_dict_or_path=config):
                model = LlamaForCausalLM(reference.config)
            engine = start(model) if is_started else None
            dts.load_model(engine or model, folder)
            assert two_losses(engine or start(model)) == expected
        assert not warnings

    run(work)


def test_a_resume_after_to_empty_rebuilds_the_buffers(tmp_path):
    def work(rank):
        engines.start_process_group("fsdp2")
        saved = sharded(models.llama())
        dts.Checkpointer(tmp_path, {"model": saved}).save(1)
        model = emptied(sharded(on_meta(models.llama())), zeros)
        dts.Checkpointer(tmp_path, {"model": model}).resume()
        assert torch.equal(models.logits(model), models.logits(models.llama()))

    run(work)
