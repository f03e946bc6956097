"""Tells what is at a path, from file names alone. Importing this does not import torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from dist_tiedsave.core.errors import DamagedError, UnsupportedError, UsageError
from dist_tiedsave.core.names import ADAPTER, DIFFUSION, belongs_to, is_diffusion, stem_of_file
from dist_tiedsave.format.rank_pieces import is_rank_file
from dist_tiedsave.format.text import checked_name
from dist_tiedsave.hosts.other_tools import VERL_FILES
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.staged import STAGING
from dist_tiedsave.storage.folder import Folder, open_folder

Kind = Literal["safetensors", "deepspeed", "dcp", "verl", "pieces", "pickle"]
TITLES = {
    "safetensors": "safetensors",
    "deepspeed": "DeepSpeed checkpoint",
    "dcp": "torch.distributed.checkpoint",
    "verl": "verl checkpoint",
    "pieces": "safetensors in pieces",
    "pickle": "PyTorch pickle",
}
PICKLES = (
    "pytorch_model_fsdp.bin",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.bin",
    f"{DIFFUSION}.bin.index.json",
    f"{DIFFUSION}.bin",
)
VERL_FILE = re.compile(r"model_world_size_(\d{1,9})_rank_\d+\.pt")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_OTHER_FORMATS = (".gguf", ".onnx", ".h5", ".keras", ".msgpack", ".npz", ".pb", ".tflite", ".pdparams", ".nemo")
_TRAINING_FILES = re.compile(r"optimizer|scheduler|scaler|sampler|rng_state|training_args|dl_state_dict|\.")
_FORMATS_READ = "These are: safetensors, DeepSpeed, torch.distributed.checkpoint, verl's and PyTorch state dicts."


@dataclass(frozen=True)
class WeightSource:
    """One copy of a model's weights, in one of the formats that are read."""

    kind: Kind
    # The folder or file that holds the weights.
    path: Path
    # The checkpoint's folder.
    root: Path
    # For safetensors: the set's stem, or else the one file that was asked for.
    stem: str = ""
    file: str = ""

    @property
    def side_folder(self) -> Path:
        """Where to look for a config and a tokenizer."""
        return self.root / "huggingface" if self.kind == "verl" else self.root

    @property
    def is_diffusers(self) -> bool:
        """Whether its files have the names that diffusers gives them."""
        return is_diffusion(self.stem or stem_of_file(self.file) or self.path.name)

    @property
    def is_adapter(self) -> bool:
        """Whether its files have the names that PEFT gives them."""
        return self.stem == ADAPTER or self.path.name == f"{ADAPTER}.bin"

    @property
    def is_engines(self) -> bool:
        """Whether these are the files of DeepSpeed or FSDP, as opposed to an export."""
        return self.kind in ("deepspeed", "dcp", "verl") or self.path.name == "pytorch_model_fsdp.bin"


def find_sources(path: Path) -> list[WeightSource]:
    """Every copy of the weights at `path`. The one that from_pretrained would read comes first."""
    if disk.lexists(path) and not disk.is_folder(path):
        disk.require_file(path)
        if path.name.endswith(".safetensors"):
            return [WeightSource("safetensors", path.parent, path.parent, file=path.name)]
        if stem := stem_of_file(path.name):  # an index, which picks one variant's shards
            return [WeightSource("safetensors", path.parent, path.parent, stem)]
        is_one_ranks = path.name.endswith("_states.pt") or VERL_FILE.fullmatch(path.name)
        if path.suffix in _PICKLE_SUFFIXES and not is_one_ranks:
            return [WeightSource("pickle", path, path.parent)]
        if path.suffix in _OTHER_FORMATS:
            raise UnsupportedError(f"{path} is in a format that is not read. {_FORMATS_READ}")
        raise UnsupportedError(f"{path} is not a whole checkpoint. Give its folder.")
    folder = open_folder(path)
    names = sorted({*disk.names_in(path), *(folder.manifest.files if folder.manifest else ())})
    sources = [WeightSource("safetensors", path, path, stem) for stem in _stems(names, folder)]
    sources += [WeightSource("pickle", path / name, path) for name in PICKLES if name in names][:1]
    if any(map(is_rank_file, names)):
        sources.append(WeightSource("pieces", path, path))
    if any(map(VERL_FILE.fullmatch, names)):
        sources.append(WeightSource("verl", path, path))
    if tag := _deepspeed_tag(path, names):
        sources.append(WeightSource("deepspeed", tag, path.parent if tag == path else path))
    for inner in (path, path / "pytorch_model_fsdp_0"):
        if disk.lexists(inner / ".metadata") or disk.glob(inner, "*.distcp"):
            is_tag = inner == path and path.name.startswith("pytorch_model_fsdp")
            sources.append(WeightSource("dcp", inner, path.parent if is_tag else path))
    if not sources:
        _refuse_without_weights(path, names)
    return sources


def _stems(names: list[str], folder: Folder) -> list[str]:
    if folder.model_outranks_diffusion():
        return ["model"]
    for stem in (DIFFUSION, "model", ADAPTER):
        if any(belongs_to(stem, name) for name in names):
            return [stem]
    names = [name for name in names if not is_rank_file(name)]
    stems = sorted({stem_of_file(n) or n for n in names if n.endswith(".safetensors") and "/" not in n})
    if len(stems) > 1:
        raise UnsupportedError(
            f"{folder.path} holds several sets of weights: {', '.join(stems)}. "
            "Give one file, or the index of its shards."
        )
    return stems


def _deepspeed_tag(path: Path, names: list[str]) -> Path | None:
    tags = ["", "pytorch_model"]
    if disk.is_file(path / "latest"):
        with disk.open_file(path / "latest") as file:
            latest = file.read(255).decode("utf-8-sig", "replace").strip()
        if latest:
            tags.append(checked_name(latest, path / "latest"))
    steps = [name for name in names if re.fullmatch(r"global_step\d+", name)]
    tags += sorted(steps, key=lambda name: -int(name.removeprefix("global_step")))
    return next((path / tag for tag in tags if disk.glob(path / tag, "*_states.pt")), None)


def _has_weights(folder: Path) -> bool:
    return any(disk.glob(folder, pattern) for pattern in ("*.safetensors", VERL_FILES, "*.distcp"))


def verls_roles_in(folder: Path) -> list[str]:
    """The subfolders, such as `actor`, that have verl's weights."""
    return sorted({file.parent.name for file in disk.glob(folder, f"*/{VERL_FILES}")})


def _refuse_without_weights(path: Path, names: list[str]) -> NoReturn:
    """Only a folder that has lost its weights, or never had any, is damaged."""
    if not names:
        raise DamagedError(f"{path} is an empty folder. Check the path, and whether the save ran on another node.")
    if STAGING in names:
        raise DamagedError(f"{path} holds only a save that was never finished. Use the checkpoint before it.")
    if any(re.fullmatch(r"pytorch_model_fsdp(_\d+)?_rank\d+\.bin", name) for name in names):
        raise UnsupportedError(
            f"{path} holds FSDP's per-rank files, which do not record where their pieces belong. "
            "Load it in the same job."
        )
    if inner := [name for name in names if re.fullmatch(r"checkpoints?|(checkpoint|step|global_step)[-_]\d+", name)]:
        raise UsageError(f"{path} holds no weights itself. Give one checkpoint inside it, such as {inner[-1]}.")
    candidates = [name for name in names if not _TRAINING_FILES.match(name)]
    if other := next((name for name in candidates if name.endswith(_OTHER_FORMATS)), None):
        raise UnsupportedError(f"{path} holds {other}, which is in a format that is not read. {_FORMATS_READ}")
    if pickle := next((name for name in candidates if name.endswith(_PICKLE_SUFFIXES)), None):
        raise UsageError(f"{path} has no weights under a usual name. Give one file, such as {pickle}.")
    if subfolder := next((name for name in candidates if _has_weights(path / name)), None):
        raise UsageError(f"{path} holds no weights itself. Give one folder inside it, such as {subfolder}.")
    if any(disk.is_folder(path / name) for name in candidates):
        raise UnsupportedError(f"{path} holds no weights in a format that is read. {_FORMATS_READ}")
    raise DamagedError(
        f"{path} holds no safetensors, DeepSpeed, torch.distributed.checkpoint or pytorch_model.bin weights."
    )
