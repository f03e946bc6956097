"""The weights that a folder has beside its main ones: what hooks wrote, variants, and a wrapper's modules. No torch."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.names import ADAPTER, stem_of_file
from dist_tiedsave.foreign.detect import PICKLES, WeightSource
from dist_tiedsave.foreign.findings import Finding
from dist_tiedsave.format.rank_pieces import is_rank_file
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import open_leniently

MODULES = "modules.json"
_ROUTER = "router_config.json"
# Other checkpoints of a run, and our folders of training state.
_NOT_WEIGHTS = re.compile(r"\..*|checkpoints|checkpoint[-_]\d+|optimizer(_\d+)?|objects|unlisted")
# As deep as a Router's modules lie in a checkpoint's second model.
_DEEPEST = 3


def all_weights(root: Path) -> Iterator[WeightSource]:
    """Each set of safetensors files in `root` and below it, and the usual pickle of a subfolder that has none."""

    def visit(folder: Path, depth: int) -> Iterator[WeightSource]:
        names = sorted(name for name in disk.names_in(folder) if not is_rank_file(name))
        stems = sorted({stem for name in names if not name.startswith(".") and (stem := stem_of_file(name))})
        yield from (WeightSource("safetensors", folder, folder, stem) for stem in stems)
        if depth and not stems:
            yield from [WeightSource("pickle", folder / name, folder) for name in PICKLES if name in names][:1]
        if depth < _DEEPEST:
            for inner in (folder / name for name in names if not _NOT_WEIGHTS.fullmatch(name)):
                if disk.is_folder(inner) and not disk.is_link(inner) and not open_leniently(inner).has_run_state:
                    yield from visit(inner, depth + 1)

    return visit(root, 0)


def title_of(source: WeightSource, root: Path) -> str:
    """The name to show for a source, such as `unet/diffusion_pytorch_model.fp16`."""
    return (source.path / source.stem).relative_to(root).as_posix()


def main_weights(folder: Path) -> WeightSource | None:
    """What a module's loader reads from its folder, if that has weights."""
    names = disk.names_in(folder) if disk.is_folder(folder) else []
    stems = {stem_of_file(name) for name in names}
    sources = [WeightSource("safetensors", folder, folder, s) for s in ("model", ADAPTER) if s in stems]
    sources += [WeightSource("pickle", folder / name, folder) for name in PICKLES if name in names]
    return sources[0] if sources else None


def variants_beside(source: WeightSource) -> list[str]:
    """The other variants in the folder of `source`, such as `fp16`."""
    stems = {stem for name in disk.names_in(source.root) if (stem := stem_of_file(name))} - {source.stem}
    base = f"{source.stem.partition('.')[0]}."
    return sorted(stem.removeprefix(base) for stem in stems if stem.startswith(base))


def inside_folder(finding: Finding, folder: str, title: str | None = None) -> Finding:
    """Rewrites a finding about a subfolder as one about the folder that holds it."""
    if not (folder or title):
        return finding
    subjects = tuple(posixpath.join(folder, subject) for subject in finding.subjects)
    return replace(finding, subjects=subjects or (folder,), problem=f"In {title or folder}: {finding.problem}")


@dataclass(frozen=True)
class SentenceModule:
    """One module of a sentence-transformers model. The first usually has the root, "", as its folder."""

    folder: str
    # What the names of its tensors begin with in memory.
    prefix: str


def sentence_modules(root: Path) -> list[SentenceModule]:
    """The modules that `root` lists, each Router followed by those inside it. Empty for any other folder."""
    if not disk.is_file(root / MODULES):
        return []
    text = disk.read_bytes(root / MODULES)
    try:
        listed = [SentenceModule(item["path"], f"{item['name']}.") for item in json.loads(text)]
        return [found for module in listed for found in _with_routes(root, module)]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise DamagedError(
            f"{root} does not list its modules as sentence-transformers does ({error!r}).",
            remedy=f"Restore {MODULES}, or give the weights' own file.",
        ) from error


def _with_routes(root: Path, module: SentenceModule) -> Iterator[SentenceModule]:
    if module.folder.startswith("/") or ".." in module.folder.split("/"):
        raise DamagedError(f"{root} lists a module outside itself: {module.folder}.", remedy=f"Correct {MODULES}.")
    yield module
    if not disk.is_file(root / module.folder / _ROUTER):
        return
    routes, prefixes = disk.read_json(root / module.folder / _ROUTER)["structure"], dict[str, str]()
    for route, folders in routes.items():
        for index, folder in enumerate(folders):
            prefixes.setdefault(folder, f"{module.prefix}sub_modules.{route}.{index}.")
    for folder, prefix in prefixes.items():
        if folder.strip("./"):
            yield from _with_routes(root, SentenceModule(posixpath.join(module.folder, folder), prefix))
