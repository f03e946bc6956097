"""docs/format.md names every key that a save writes."""

import json
import re
from pathlib import Path

import deepspeed
import torch
from safetensors import safe_open

import dist_tiedsave as dts
from tests.support import engines, models
from tests.support.ranks import run
from tests.support.training import batch, linear_decay

PAGE = Path(__file__).parents[2] / "docs/format.md"
# The keys of these are the run's own names: of files, tensors, parameters and hyperparameters.
BY_NAME = {"sets", "files", "ties", "crc32", "params", "tensors", "scalars", "options", "weight_map"}


def keys_in(value, are_names=False):
    if isinstance(value, list):
        for item in value:
            yield from keys_in(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not are_names:
                yield key
            yield from keys_in(item, not are_names and key in BY_NAME)


def test_every_key_of_a_checkpoint_is_on_the_format_page(tmp_path):
    def work(rank):
        engines.start_process_group("zero2")
        model = models.llama()
        optimizer = torch.optim.AdamW(model.parameters())
        config = engines.zero_config(2, "fp16")
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, lr_scheduler=linear_decay(9)(optimizer), config=config
        )
        engine.backward(engine(**{name: value.to(engine.device) for name, value in batch(0).items()}).loss)
        engine.step()
        state = {"model": engine, "notes": {"best": torch.ones(2)}, "data": torch.utils.data.DataLoader(range(3))}
        dts.Checkpointer(tmp_path, state, max_shard_size=5000).save(1)

    run(work, 1)
    folder = tmp_path / "checkpoint-1"
    written = set(torch.load(folder / "rng/rank0.pt", weights_only=True))
    for name in ("tiedsave.json", "optimizer/groups.json", "model.safetensors.index.json"):
        written.update(keys_in(json.loads((folder / name).read_text())))
    for path in folder.rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            written.update(file.metadata() or {})

    assert {"format_version", "pace", "cur_scale", "scalars", "tiedsave.ties"} <= written
    code = " ".join(re.findall(r"`([^`\n]+)`", PAGE.read_text()))
    assert written - set(re.findall(r"[\w.-]+", code)) == set()
