"""Tells a hub id from a path, and brings the weights that it names into huggingface_hub's cache."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError, TiedSaveError, abbreviate
from dist_tiedsave.core.names import index_file, single_file
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.records import read_index
from dist_tiedsave.transfer.team import Team

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_ID = re.compile(rf"(?:{_NAME}/)?{_NAME}", re.ASCII)
# Names that the hub would allow, but that people give to files and to checkpoints.
_LOCAL_NAME = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|json)|(checkpoint[-_]|global_step)\d+")


def locate(team: Team, source: str | os.PathLike[str], stems: Sequence[str], revision: str | None = None) -> Path:
    """The path of `source` on rank 0, which first downloads the sets named `stems` if it is a hub id. Collective."""
    path = disk.as_path(source)

    def download() -> Path | None:
        return _Repository(str(source), revision).download(team, stems) if is_hub_id(source) else None

    return team.lead(download) or path


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    """Whether to ask the hub, which is never told of what is clearly a path.

    | source                                           | is                                            |
    |--------------------------------------------------|-----------------------------------------------|
    | anything that exists, and any `Path`             | a path                                        |
    | `/a`, `./a`, `~/a`, `a/`, `a/b/c`                | a path, since no id looks like that           |
    | `a/model.safetensors`, `a/checkpoint-500`        | a path, by its last part                      |
    | `runs/best`, where `runs` exists                 | a path, with a mistake in its last part       |
    | `gpt2`, `openai-community/gpt2`                  | an id                                         |
    """
    if not isinstance(source, str) or not _ID.fullmatch(source) or "--" in source or ".." in source:
        return False
    parts = source.split("/")
    return not _LOCAL_NAME.fullmatch(parts[-1]) and not disk.lexists(disk.as_path(parts[0]))


def local_folder(source: str, revision: str | None) -> Path | None:
    """A model's folder, given as that or as the id of a model in the cache. It never asks the hub."""
    path = disk.as_path(source)
    if disk.is_folder(path):
        return path
    if not _ID.fullmatch(source) or "--" in source or ".." in source or disk.lexists(path):
        return None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(source, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


class _Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        # The cache's folder for the commit that the first file came from. A push must not give us parts of two.
        self._snapshot: Path | None = None
        self._is_reachable = True

    def download(self, team: Team, stems: Sequence[str]) -> Path:
        from huggingface_hub import constants

        blobs = disk.as_path(constants.HF_HUB_CACHE) / "--".join(["models", *self._name.split("/")]) / "blobs"
        with team.ticking_while(lambda: disk.size_under(blobs), silent=True):
            for stem in stems:
                self._download_set(stem)
        assert self._snapshot
        return self._snapshot

    def _download_set(self, stem: str) -> None:
        """Takes the first form that the repository has, in the order in which from_pretrained looks."""
        folder, base = posixpath.split(stem)
        pickle = posixpath.join(folder, "pytorch_model.bin" if base == "model" else f"{base}.bin")
        forms = [single_file(stem), index_file(stem), pickle, f"{pickle}.index.json"]
        for name in forms:
            path = self._file(name)
            if path is None:
                continue
            if name.endswith(".json"):
                for shard in sorted(set(read_index(path).values())):
                    shard = posixpath.join(folder, shard)
                    if self._file(shard) is None:
                        raise self._lacks([shard])
            return
        raise self._lacks(forms)

    def _file(self, name: str) -> Path | None:
        """Returns None if the repository has no such file, or the hub is out of reach and the cache has none."""
        from huggingface_hub import errors, hf_hub_download

        commit = self._snapshot.name if self._snapshot else self._revision
        try:
            path = Path(hf_hub_download(self._name, name, revision=commit, local_files_only=not self._is_reachable))
        except errors.LocalEntryNotFoundError:
            self._is_reachable = False  # or each further file would wait for the same retries
            return None
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise TiedSaveError(
                f"{self._name} is a gated model on the hub. Ask for access on its page, and set HF_TOKEN on rank 0."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise DamagedError(
                f"{disk.as_path(self._name)} does not exist, and the hub has no model {self._name}.",
                remedy="Check the path or the id. For a private model, set HF_TOKEN on rank 0.",
            ) from error
        except Exception as error:  # the classes depend on huggingface_hub's HTTP client, which differs by version
            raise DamagedError(
                f"{disk.as_path(self._name)} does not exist. As a hub id, {self._name} could not give {name} "
                f"({type(error).__name__}: {error}).",
                remedy="Check the path, or else rank 0's HF_TOKEN, its connection and the room in its cache.",
            ) from error
        self._snapshot = path.parents[name.count("/")]
        return path

    def _lacks(self, names: Sequence[str]) -> DamagedError:
        if self._is_reachable:
            return DamagedError(
                f"The hub's {self._name} has no {abbreviate(names)}.",
                remedy="Check the id. For weights in a subfolder or under another name, download them with "
                "huggingface_hub and give their path.",
            )
        return DamagedError(
            f"{disk.as_path(self._name)} does not exist. As a hub id, {self._name} has no {abbreviate(names)} in the "
            "cache, and the hub is out of reach.",
            remedy="Check the path, or else rank 0's connection and HF_HUB_OFFLINE.",
        )
