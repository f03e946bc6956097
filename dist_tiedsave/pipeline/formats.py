"""Says what a folder holds when it lacks the safetensors weights that a load asks for."""

from __future__ import annotations

from pathlib import Path
from typing import NoReturn

from dist_tiedsave.core.errors import DamagedError, MismatchError, UnsupportedError, UsageError, abbreviate
from dist_tiedsave.core.names import belongs_to
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder

_OTHER_FORMATS = {
    "a PyTorch pickle": ("pytorch_model*.bin", "adapter_model.bin"),
    "a DeepSpeed ZeRO checkpoint": ("*_model_states.pt", "[!.]*/*_model_states.pt"),
    "a torch.distributed.checkpoint": ("*.distcp", "pytorch_model_fsdp*/*.distcp"),
}
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


def refuse_file(path: Path) -> NoReturn:
    """For a file that is not all the weights of the model, as safetensors."""
    remedy = "Give its folder."
    if path.suffix in _PICKLE_SUFFIXES:
        remedy = f"It is a PyTorch pickle: convert it with `dist-tiedsave consolidate {path} OUT`, and load OUT."
    raise UsageError(f"{path} is not the one safetensors file that this model needs. {remedy}")


def refuse_folder(folder: Folder, stem: str) -> NoReturn:
    """For a folder with no set named `stem`. It is damaged only if it has no other weights, or a part of that set."""
    path = folder.path
    lack = f"{path} has no {stem}.safetensors"
    others = sorted(file.name for file in disk.glob(path, "*.safetensors"))
    if any(belongs_to(stem, name) for name in others):
        raise DamagedError(f"{lack}, and no index of its shards. Rebuild that with `dist-tiedsave repair`.")
    for title, patterns in _OTHER_FORMATS.items():
        if any(disk.glob(path, pattern) for pattern in patterns):
            raise UnsupportedError(
                f"{path} holds {title}, and load_model reads only safetensors. "
                f"Convert it with `dist-tiedsave consolidate {path} OUT`, and load OUT."
            )
    if folder.has_set("adapter_model"):
        raise MismatchError(f"{lack}: it holds a PEFT adapter. Load it into a PEFT model with the adapters it had.")
    if folder.has_set("model"):
        raise MismatchError(f"{lack}: it holds a whole model. Load it into the base model, before adding adapters.")
    if others:
        raise UsageError(f"{lack}, but it has {abbreviate(others)}. Give the path of the file to load.")
    if pickles := sorted(name for name in disk.names_in(path) if Path(name).suffix in (".pt", ".pth", ".ckpt")):
        raise UnsupportedError(
            f"{lack}, but it has the PyTorch pickles {abbreviate(pickles)}. "
            "If one holds the weights, convert it with `dist-tiedsave consolidate FILE OUT`, and load OUT."
        )
    raise DamagedError(f"{lack}, nor weights in another format. Check the path, and whether the save finished.")
