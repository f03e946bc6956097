"""Tells which weights FSDP1 had in each tensor that its optimizer stepped. The optimizer's file has only their sizes.

Each such tensor is one module's weights laid end to end, or with `use_orig_params` one weight, and they come in the
order of the model. The first may be the root's, which has all that is left. So the sizes prove the names, if going
through the model from the front and from the back gives the same ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.core.views import same_bytes

# Whether so many elements are those of one tensor of the optimizer.
Fits = Callable[[int], bool]


def names_in_each(stepped: Sequence[Fits], weights: Mapping[str, TensorSpec]) -> list[list[str]] | None:
    """None unless the sizes prove them."""
    below_root = _proven(stepped[1:], weights)
    if below_root is not None:
        taken = {name for names in below_root for name in names}
        rest = [name for name in weights if name not in taken]
        for root in (rest, _without_copies(rest, weights)):
            if stepped[0](sum(weights[name].numel for name in root)):
                return [root, *below_root]
    return _proven(stepped, weights)


def _proven(stepped: Sequence[Fits], weights: Mapping[str, TensorSpec]) -> list[list[str]] | None:
    forwards, backwards = _first_fits(stepped, weights), _first_fits(stepped[::-1], dict(reversed([*weights.items()])))
    return forwards if backwards is not None and forwards == [names[::-1] for names in backwards[::-1]] else None


def _first_fits(stepped: Sequence[Fits], weights: Mapping[str, TensorSpec]) -> list[list[str]] | None:
    modules: dict[str, list[str]] = {}
    for name in weights:
        for prefix in _prefixes(name):
            modules.setdefault(prefix, []).append(name)
    found: list[list[str]] = []
    taken: set[str] = set()
    for name in weights:
        if name in taken or len(found) == len(stepped):
            continue
        for members in (modules[prefix] for prefix in _prefixes(name) if modules[prefix][0] == name):
            if stepped[len(found)](sum(weights[member].numel for member in members)):
                found.append(members)
                taken.update(members)
                break
    return found if len(found) == len(stepped) else None


def _prefixes(name: str) -> Iterable[str]:
    """Of the modules around a weight, the outermost first, and then the weight's own name."""
    words = name.split(".")
    return (".".join(words[:count]) for count in range(1, len(words) + 1))


def _without_copies(names: Sequence[str], weights: Mapping[str, TensorSpec]) -> list[str]:
    """A tied matrix is in the state dict under each of its names. Vectors may be equal by chance, as norms begin."""
    kept: list[str] = []
    for name in names:
        if len(weights[name].shape) < 2 or not any(same_bytes(weights[name], weights[other]) for other in kept):
            kept.append(name)
    return kept
