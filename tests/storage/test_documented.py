"""docs/format.md describes every key that a save writes, with the record that has it."""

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


def blocks_of(page):
    """The keys that each table or paragraph describes, each with the further keys that its row names."""
    blocks = []
    for block in page.split("\n\n"):
        if block.startswith("|"):
            rows = [line.split("|", 2)[1:] for line in block.splitlines()[2:]]
            blocks.append({key: words_in_code(rest) for first, rest in rows for key in words_in_code(first)})
        else:
            blocks.append(dict.fromkeys(words_in_code(block), ()))
    return blocks


def words_in_code(text):
    return re.findall(r"[\w.-]+", " ".join(re.findall(r"`([^`\n]+)`", text)))


def records_in(value, are_names=False):
    """The dicts with fixed keys that a value is made of."""
    if isinstance(value, list):
        return [record for item in value for record in records_in(item)]
    if not isinstance(value, dict):
        return []
    if are_names:
        return records_in(list(value.values()))
    if set(value) == {"dict"}:  # a tagged dict
        return records_in(value["dict"])
    return [value]


def undocumented(record, blocks, path, parent_row=()):
    """The paths of the keys that the page lacks.

    A record is described in one place: the row of the key that holds it, a table or a paragraph, whichever has most of
    its keys. A key that is named only elsewhere on the page does not count.
    """
    places = [dict.fromkeys(parent_row, ()), *blocks]
    place = max(places, key=lambda rows: len(rows.keys() & record.keys()))
    missing = {f"{path}: {key}" for key in record if key not in place}
    for key, value in record.items():
        for inner in records_in(value, key in BY_NAME):
            missing |= undocumented(inner, blocks, f"{path}: {key}", place.get(key, ()))
    return missing


def test_a_key_counts_only_in_the_table_of_its_record():
    page = "Any `size`.\n\n| key |  |\n|-|-|\n| `id`, `rank` | its `epoch` |\n\n| key |  |\n|-|-|\n| `step` | |\n"
    record = {"id": 1, "rank": {"epoch": 1, "size": 1}, "step": 1, "epoch": 1}
    assert undocumented(record, blocks_of(page), "file") == {"file: rank: size", "file: step", "file: epoch"}


def test_every_key_of_a_checkpoint_has_a_row_in_the_table_of_its_record(tmp_path):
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
    records = {"rng/rank0.pt": dict.fromkeys(torch.load(folder / "rng/rank0.pt", weights_only=True))}
    for name in ("tiedsave.json", "optimizer/groups.json", "model.safetensors.index.json"):
        records[name] = json.loads((folder / name).read_text())
    for path in folder.rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            records[str(path.relative_to(folder))] = file.metadata() or {}
    for key in ("format_version", "pace", "cur_scale", "scalars", "tiedsave.ties"):
        assert f'"{key}"' in json.dumps(records)

    blocks = blocks_of(PAGE.read_text())
    assert [key for name, record in records.items() for key in sorted(undocumented(record, blocks, name))] == []
