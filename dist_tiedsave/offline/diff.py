"""`dist-tiedsave diff`."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from dist_tiedsave.core.names import natural
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.plan import check
from dist_tiedsave.core.stored import dtype_name
from dist_tiedsave.core.tensors import Conversion, TensorSpec, Values, whole
from dist_tiedsave.core.views import chunks, read
from dist_tiedsave.foreign.adapters import adapter_in
from dist_tiedsave.foreign.detect import WeightSource, find_sources
from dist_tiedsave.foreign.read import read_source
from dist_tiedsave.foreign.subfolders import main_weights, sentence_modules
from dist_tiedsave.offline.convert import contents_of
from dist_tiedsave.offline.examine import examine, read_config
from dist_tiedsave.offline.unchanged import unchanged
from dist_tiedsave.pipeline.progress import progress_bar
from dist_tiedsave.storage import disk


@dataclass(frozen=True)
class Difference:
    name: str
    # None where the shapes differ, or where one side is not finite and the other is.
    largest: float | None
    elements: int
    detail: str = ""


@dataclass
class Comparison:
    compared: int = 0
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    # The largest first.
    differences: list[Difference] = field(default_factory=list)

    @property
    def is_equal(self) -> bool:
        return not (self.differences or self.only_in_a or self.only_in_b)


def diff(path_a: Path, path_b: Path) -> Comparison:
    """Compares two checkpoints. Both first get the names of stock files, so that any formats compare."""
    with unchanged(path_a), unchanged(path_b):
        return _diff(path_a, path_b)


def _diff(path_a: Path, path_b: Path) -> Comparison:
    source_a, source_b = (find_sources(path)[0] for path in (path_a, path_b))
    a, b = _side(path_a, source_a, source_b), _side(path_b, source_b, source_a)
    shared = sorted(a.keys() & b.keys(), key=natural)
    result = Comparison(len(shared), sorted(a.keys() - b.keys(), key=natural), sorted(b.keys() - a.keys(), key=natural))
    with progress_bar("Comparing", sum(a[name].nbytes for name in shared), None) as progress:
        for name in shared:
            if difference := _compare(_with_values(a[name]), _with_values(b[name])):
                result.differences.append(replace(difference, name=name))
            progress(a[name].nbytes)
    _convert.cache_clear()
    result.differences.sort(key=lambda found: -math.inf if found.largest is None else -found.largest)
    return result


def _side(path: Path, source: WeightSource, other: WeightSource) -> dict[str, TensorSpec]:
    """The tensors of a sentence-transformers model's other modules are named as in `2_Dense/linear.weight`."""
    tensors = _as_in_stock_files(source, [source.side_folder, other.side_folder])
    if disk.is_folder(path) and not source.is_engines:
        for module in sentence_modules(path):
            if module.folder and (own := main_weights(path / module.folder)):
                for name, tensor in _as_in_stock_files(own, [own.root]).items():
                    tensors[f"{module.folder}/{name}"] = tensor
    return tensors


def _as_in_stock_files(source: WeightSource, config_folders: list[Path]) -> dict[str, TensorSpec]:
    checkpoint = read_source(source)
    adapter = adapter_in(source, checkpoint)
    examined = examine(adapter.checkpoint, None) if adapter else examine(checkpoint, read_config(config_folders))
    tensors = {t.name: t for t in contents_of(examined, Options(ties="copy")).sets[0].tensors}
    empty = (name for finding in examined.findings if finding.kind == "placeholder" for name in finding.subjects)
    return tensors | {name: TensorSpec(name, torch.float32, (0,)) for name in empty}


def _with_values(tensor: TensorSpec) -> TensorSpec:
    if tensor.conversion:
        return replace(whole(tensor.name, _convert(tensor.conversion)[tensor.name]), dtype=tensor.dtype)
    check(tensor)
    return tensor


@functools.lru_cache(maxsize=4)
def _convert(conversion: Conversion[TensorSpec]) -> Values:
    return conversion.run({name: read(t, 0, t.numel).view(t.shape) for name, t in conversion.inputs.items()})


def _compare(a: TensorSpec, b: TensorSpec) -> Difference | None:
    if a.shape != b.shape:
        return Difference(a.name, None, max(a.numel, b.numel), f"shape {a.shape} against {b.shape}")
    largest, elements = 0.0, 0
    wide = torch.complex128 if a.dtype.is_complex or b.dtype.is_complex else torch.float64
    for low, high in chunks(replace(a, dtype=torch.float64)):
        x, y = read(a, low, high), read(b, low, high)
        if a.dtype == b.dtype:
            unequal = (x.view(torch.uint8) != y.view(torch.uint8)).view(len(x), -1).any(dim=1)
        else:
            unequal = ~torch.isclose(x.to(wide), y.to(wide), rtol=0, atol=0, equal_nan=True)
        if count := int(unequal.sum()):
            elements += count
            gaps = (x.to(wide) - y.to(wide))[unequal].abs()
            largest = max(largest, float(gaps.nan_to_num(math.inf, math.inf).max()))
    detail = f"{dtype_name(a.dtype)} against {dtype_name(b.dtype)}" if a.dtype != b.dtype else ""
    if not elements and not detail:
        return None
    return Difference(a.name, largest if math.isfinite(largest) else None, elements, detail)
