"""Describes a folder as other code finds it, and compares that between a stock run and ours."""

import json
import re
from pathlib import Path

import safetensors.torch

from tests.support import models

# The stock files whose place our portable optimizer state takes.
_ENGINES_STATE = re.compile(
    r"optimizer\.(pt|bin)|pytorch_model_fsdp\.bin|(optimizer|pytorch_model_fsdp)_0/.*|global_step\d+/.*|latest|zero_to_\w+\.py"
)
_OUR_STATE = re.compile(r"tiedsave\.json|scheduler\.pt|optimizer/(groups\.json|state.*)|loaders/rank\d+\.pt")
# Stock does not wait for the other ranks to write these before it calls on_save.
_OTHER_RANKS_FILE = re.compile(r"rng_state_[1-9]\d*\.pth")
# It has no configs, so that nothing takes it for a model or an adapter.
_SECOND_COPY = re.compile(r"resume/weights/[^/]*\.safetensors(\.index\.json)?")


def look_at(folder):
    """Its name, what each of its files holds, and the files that lie beside it."""
    folder = Path(folder)
    inside = {path.relative_to(folder).as_posix(): _contents(path) for path in folder.rglob("*") if path.is_file()}
    beside = {"../args.json": _contents(folder.parent / "args.json")} if (folder.parent / "args.json").exists() else {}
    return {".": folder.name} | inside | beside


def _contents(path):
    """Files that hold times or paths differ between any two runs, so of those only the name counts."""
    if path.suffix == ".safetensors":
        tensors = safetensors.torch.load(path.read_bytes())
        return f"{len(tensors)} tensors with the digest {models.digest(tensors)[:12]}"
    if path.name == "trainer_state.json":
        return {"global_step": json.loads(path.read_text())["global_step"]}
    if path.name.endswith("config.json") or path.name == "args.json":
        values = json.loads(path.read_text())
        return {key: sorted(value) if key == "target_modules" else value for key, value in values.items()}
    return "a file"


def differences(stock, ours, *, may_have_second_copy):
    """Each is a dict of what `look_at` gave, by the moment at which it looked."""
    found = []
    for moment, expected in stock.items():
        if moment not in ours:
            found.append(f"{moment}: it never comes")
            continue
        seen = ours[moment]
        for name in sorted(expected.keys() | seen.keys()):
            if name not in seen and not _ENGINES_STATE.fullmatch(name):
                found.append(f"{moment}: {name} is missing")
            elif name not in expected and not _may_be_added(name, may_have_second_copy):
                found.append(f"{moment}: {name} is there, and not in stock")
            elif name in seen and name in expected and seen[name] != expected[name]:
                found.append(f"{moment}: {name} {_difference(seen[name], expected[name])}")
    return found


def _may_be_added(name, may_have_second_copy):
    if _SECOND_COPY.fullmatch(name):
        return may_have_second_copy
    return _OUR_STATE.fullmatch(name) or _OTHER_RANKS_FILE.fullmatch(name)


def _difference(seen, expected):
    if isinstance(seen, dict):
        keys = sorted(key for key in seen.keys() | expected.keys() if seen.get(key, ...) != expected.get(key, ...))
        seen, expected = ({key: values[key] for key in keys if key in values} for values in (seen, expected))
    return f"has {seen}, and stock's has {expected}"
