"""What every architecture has to pass."""

import torch

import dist_tiedsave as dts
from tests.support import engines, ranks
from tests.support.models import assert_same, digests, stock_read, weights
from tests.sweep import tiny


def _reload_fault(model, folder):
    """How the model that stock from_pretrained gives differs from `model`, if it does."""
    try:
        back = type(model).from_pretrained(folder, dtype=torch.float32)
        for param in back.parameters():
            param.data = param.data.clone()
        assert_same(weights(back), weights(model))
        if (expected := tiny.logits(model)) is not None:
            torch.testing.assert_close(tiny.logits(back), expected, rtol=0, atol=0, equal_nan=True)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
    return None


def unsharded(name, model_type, folder):
    """Returns what was found. `failure` is ours; `stock_fault` is what goes wrong with stock's own save."""
    try:
        config = tiny.tiny_config(name, model_type)
    except Exception as error:
        return {"unbuilt": " ".join(str(error).split())[:120]}
    model = tiny.build(name, config, 0)
    result = {"config": config, "runs": tiny.logits(model) is not None, "size": model.num_parameters()}
    try:
        tiny.build(name, config, 0).save_pretrained(folder / "stock")
        result["stock_fault"] = _reload_fault(model, folder / "stock")
    except Exception as error:
        result["stock_fault"] = f"save_pretrained raises {type(error).__name__}"
    try:
        report = dts.save_model(model, folder / "ours")
        ours = stock_read(folder / "ours")
        result |= {"tied": bool(report.ties), "converted": not ours.keys() <= weights(model).keys()}
        for source in ["ours"] if result["stock_fault"] else ["ours", "stock"]:
            target = tiny.build(name, config, 1)
            dts.load_model(target, folder / source)
            assert_same(weights(target), weights(model))
        if not result["stock_fault"]:
            assert_same(ours, stock_read(folder / "stock"))
        result["reload_fault"] = _reload_fault(model, folder / "ours")
        assert not result["reload_fault"] or result["stock_fault"], result["reload_fault"]
    except Exception as error:
        result["failure"] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return result


def sharded(name, config, engine, folder):
    """The files must be those of the unwrapped model, and must fill the sharded one."""
    for seed in (0, 1):
        dts.save_model(tiny.build(name, config, seed), folder / f"unwrapped{seed}")

    def work(rank):
        model = tiny.build(name, config, 0)
        if engine == "zero3":
            model, _ = engines.prepare(engines.start(engine), engine, model)
        else:
            # Accelerate's own wrapping fails on T5 and its kin.
            torch.distributed.init_process_group("gloo")
            model = torch.distributed.fsdp.fully_shard(model)
        dts.save_model(model, folder / engine)
        dts.load_model(model, folder / "unwrapped1")
        assert_same(engines.gathered(model), weights(tiny.build(name, config, 1)))

    ranks.run(work, 3)
    assert digests(folder / engine) == digests(folder / "unwrapped0")
