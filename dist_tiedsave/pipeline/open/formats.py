"""Says what a folder holds when it lacks the weights that a load asks for."""

from __future__ import annotations

from pathlib import Path
from typing import NoReturn

from dist_tiedsave.core.errors import DamagedError, MismatchError, UsageError, abbreviate
from dist_tiedsave.core.names import belongs_to
from dist_tiedsave.format.rank_pieces import refuse_folder_of_pieces
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder


def refuse_file(path: Path) -> NoReturn:
    """For a file that is not all the weights of the model."""
    raise UsageError(f"{path} is not a file with all the weights of this model. Give its folder.")


def refuse_folder(folder: Folder, stem: str) -> NoReturn:
    """For a folder with no set named `stem`. It is damaged only if it has no other weights, or a part of that set."""
    path = folder.path
    lack = f"{path} has no {stem}.safetensors"
    others = sorted(file.name for file in disk.glob(path, "*.safetensors"))
    if any(belongs_to(stem, name) for name in others):
        raise DamagedError(f"{lack}, and no index of its shards. Rebuild that with `dist-tiedsave repair`.")
    if folder.has_set("adapter_model"):
        raise MismatchError(f"{lack}: it holds a PEFT adapter. Load it into a PEFT model with the adapters it had.")
    if folder.has_set("model"):
        raise MismatchError(
            f"{lack}: it holds a whole model. Load it into the base model: before adding adapters, or as "
            "get_base_model()."
        )
    refuse_folder_of_pieces(path, others)
    if others:
        raise UsageError(f"{lack}, but it has {abbreviate(others)}. Give the path of the file to load.")
    if pickles := sorted(name for name in disk.names_in(path) if Path(name).suffix in (".pt", ".pth", ".ckpt")):
        raise UsageError(
            f"{lack}, but it has the PyTorch pickles {abbreviate(pickles)}. Give the path of the one to load."
        )
    raise DamagedError(f"{lack}, nor weights in another format. Check the path, and whether the save finished.")
