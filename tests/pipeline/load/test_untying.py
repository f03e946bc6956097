"""T5's config ties the head whatever its file says, and flan-t5 has a head of its own."""

import deepspeed
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForSeq2SeqLM

import dist_tiedsave as dts
from tests.support import engines, models
from tests.support.models import assert_same, t5, weights
from tests.support.ranks import run
from tests.support.training import batch

pytestmark = pytest.mark.skipif(not models.TRANSFORMERS_5, reason="transformers 4 believes the file")


def on_meta(source):
    with torch.device("meta"):
        model = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(source))
    assert model.lm_head.weight is model.shared.weight
    return model


def after_a_step(model):
    model.eval()
    model(**batch(0)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return engines.gathered(model)


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_a_warm_start_gives_the_head_a_parameter_that_trains(engine):
    source = t5(flan=True).name_or_path

    def work(rank):
        engines.start_process_group(engine)
        if engine == "zero3":
            with deepspeed.zero.Init(config_dict_or_path=engines.zero_config(3)):
                model = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(source))
        else:
            model = on_meta(source)
            for module in (*model.encoder.block, *model.decoder.block, model):
                fully_shard(module)
        assert dts.load_model(model, source) == ([], [])
        if engine == "fsdp2":
            return after_a_step(model)
        optimizer, config = torch.optim.SGD(model.parameters(), lr=0.1), engines.zero_config(3)
        trained, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        trained.eval()
        trained.backward(trained(**batch(0)).loss)
        trained.step()
        return engines.gathered(trained)

    torch.testing.assert_close(run(work)[0], after_a_step(t5(flan=True)))


def test_a_refused_load_leaves_the_tie_and_an_optimizer_is_never_left_without_the_head():
    source = t5(flan=True).name_or_path
    model = on_meta(source)
    model.extra = torch.nn.Linear(1, 1)
    with pytest.raises(dts.MismatchError, match="Missing: extra"):
        dts.load_model(model, source)
    assert model.lm_head.weight is model.shared.weight and model.shared.weight.is_meta
    del model.extra
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(dts.MismatchError, match="before you make the optimizer"):
        dts.load_model(model, source)
    optimizer.param_groups.clear()
    dts.load_model(model, source)
    assert_same(weights(model), weights(t5(flan=True)))
