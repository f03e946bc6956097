"""A model with its adapters merged, as a layout.

Nothing is merged here. Each adapted layer becomes a conversion, so the rank that writes it receives that layer's
tensors, has PEFT merge them in a copy of the layer, writes the result and drops it. The other tensors stream as usual.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat import transformers as upstream
from dist_tiedsave.compat.modules import buffers_of, children_of, parameters_of
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.tensors import Conversion, TensorSpec, Values, cast, widen
from dist_tiedsave.core.ties import Tie, find_ties, identity
from dist_tiedsave.engines.modules import bare_copy
from dist_tiedsave.layouts import is_diffusers, layout_for
from dist_tiedsave.layouts.four_bit import dequantized
from dist_tiedsave.layouts.peft_layers import AdaptedLayer, Unloaded, four_bit_scales, make_dense, unload_layer
from dist_tiedsave.layouts.plain import Arranged, Layout, Lead, keep_once

_ON_A_PLAIN_BASE = "Load the adapter on the unquantized base model, and merge that."


class MergedLayout(Layout):
    """It takes a PEFT model's tensors, and arranges those of the merged model. It is only for writing."""

    def __init__(self, skeleton: Any, unlisted: Mapping[str, TensorSpec]) -> None:
        """`unlisted` has the tensors that the state dict omits. A merge may read them, as VeRA does its projections."""
        super().__init__(skeleton)
        self._unlisted = unlisted

    def arrange(self, ties: Sequence[Tie], options: Options, lead: Lead) -> Arranged:
        model, tensors = self.merged(ties, options.dtype)
        return layout_for(model).arrange(find_ties(tensors), options, lead)

    def merged(self, ties: Sequence[Tie], dtype: torch.dtype | None) -> tuple[nn.Module, list[TensorSpec]]:
        """The merged model's skeleton and tensors. Layers merge in the wider of `dtype` and their own."""
        skeleton = bare_copy(self.model, lambda *_: None)
        _refuse_other_quantization(skeleton)
        listed = {tensor.name: replace(tie[0], name=tensor.name) for tie in ties for tensor in tie}
        listed = dequantized(four_bit_scales(skeleton) | listed, dtype)
        make_dense(skeleton, listed)
        live = {name: widen(tensor, dtype) for name, tensor in {**self._unlisted, **listed}.items()}
        modules = {f"{name}." if name else "" for name, _ in skeleton.named_modules(remove_duplicate=False)}
        unloaded = Unloaded(skeleton)

        tensors = []
        for name in listed:
            owner = next(prefix for prefix in _prefixes(name) if prefix in modules)
            if owner in unloaded.prefixes:
                tensors.append(replace(live[name], name=unloaded.prefixes[owner] + name.removeprefix(owner)))
        # Layers that have every tensor in common stay tied, as an embedding and its head do with trainable tokens.
        made: dict[Hashable, list[TensorSpec]] = {}
        for layer in unloaded.layers:
            inputs = _inputs(layer, live)
            plain = unload_layer(_filled(layer, {name: t.on_meta() for name, t in inputs.items()}), merge=False)
            sameness = (
                type(layer.module),
                *((n.removeprefix(layer.live_prefix), identity(t)) for n, t in inputs.items()),
            )
            if sameness not in made:
                made[sameness] = _outputs(layer, inputs, plain)
            tensors += [replace(tensor, name=layer.prefix + tensor.name) for tensor in made[sameness]]
            parent, _, child = layer.prefix.removesuffix(".").rpartition(".")
            children_of(unloaded.model.get_submodule(parent))[child] = plain
        # A layout keeps the first name of a tie, and takes the config's dtype from the first parameter.
        order = {name: index for index, name in enumerate(unloaded.model.state_dict())}
        tensors.sort(key=lambda tensor: order.get(tensor.name, len(order)))
        return unloaded.model, [cast(tensor, dtype) for tensor in tensors]


class BothFormsLayout(MergedLayout):
    """For a transformers or diffusers model that has PEFT's layers in it, such as `peft_model.get_base_model()`.

    from_pretrained builds the class without those layers. It would not find `q_proj.weight` under the live name
    `q_proj.base_layer.weight`, and would fill it with noise. So the files have the adapted layers in both forms:

    | form                                  | for                                                |
    |---------------------------------------|----------------------------------------------------|
    | merged, under the class's own names   | from_pretrained                                    |
    | as they are in memory, in `unlisted/` | load_model into a model that has the same adapters |

    Where a script or stock code may look for the live names in the model's own file, the second form lies there too.
    """

    def __init__(self, skeleton: Any, unlisted: Mapping[str, TensorSpec], live_stem: str) -> None:
        """`live_stem` names the set for the second form."""
        super().__init__(skeleton, unlisted)
        self._live_stem = live_stem

    def arrange(self, ties: Sequence[Tie], options: Options, lead: Lead) -> Arranged:
        try:
            model, merged = self.merged(ties, options.dtype)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"This {type(self.model).__name__} has PEFT's layers in it, which from_pretrained finds only if they "
                f"are merged. {error.cause}.",
                remedy="Save the PeftModel for the adapter alone, or call unload() first for the base alone. "
                "For a base in 4 bits, save_model merges if it is given dtype=.",
            ) from error
        arranged = layout_for(model).arrange(find_ties(merged), options, lead)
        names = {tensor.name for tensor in merged}
        in_layers = [[cast(tensor, options.dtype) for tensor in tie if tensor.name not in names] for tie in ties]
        live = keep_once([tie for tie in in_layers if tie], Options(ties="copy"))
        if options.for_stock_loader or is_diffusers(model):
            sets = [replace(own, tensors=(*own.tensors, *live.tensors)) for own in arranged.sets]
        else:
            sets = [*arranged.sets, replace(live, stem=self._live_stem)]
        return replace(arranged, sets=sets)


def _refuse_other_quantization(skeleton: nn.Module) -> None:
    for module in skeleton.modules():
        quantizer = upstream.quantizer(module)
        if quantizer is not None and not getattr(quantizer.quantization_config, "load_in_4bit", False):
            raise UnsupportedError(
                f"The base model is quantized by {type(quantizer).__name__}, and only bitsandbytes' 4-bit weights "
                "are dequantized.",
                remedy=_ON_A_PLAIN_BASE,
            )


def _prefixes(name: str) -> Iterator[str]:
    """The prefixes of the modules that a name could lie in, from the innermost to the root's."""
    parts = name.split(".")
    return ("".join(f"{part}." for part in parts[:count]) for count in reversed(range(len(parts))))


def _inputs(layer: AdaptedLayer, live: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    prefix = layer.live_prefix.removesuffix(".")
    own = itertools.chain(
        layer.module.named_parameters(prefix, remove_duplicate=False),
        layer.module.named_buffers(prefix, remove_duplicate=False),
    )
    return {name: live[name] for name, _ in own if name in live}


def _outputs(layer: AdaptedLayer, inputs: dict[str, TensorSpec], plain: nn.Module) -> list[TensorSpec]:
    """The merged layer's tensors, by their names inside it."""
    for name, param in plain.named_parameters():
        if not param.is_floating_point() or param.dtype.itemsize == 1:
            raise UnsupportedError(
                f"{layer.prefix}{name} is {param.dtype}, and an adapter cannot be added to quantized values.",
                remedy=_ON_A_PLAIN_BASE,
            )
    values = plain.state_dict(keep_vars=True)
    conversion = Conversion(inputs, functools.partial(_merge, layer, set(values)))
    return [
        TensorSpec(
            name,
            value.dtype,
            tuple(value.shape),
            kind="parameter" if isinstance(value, nn.Parameter) else "buffer",
            conversion=conversion,
            output=name,
        )
        for name, value in values.items()
    ]


def _filled(layer: AdaptedLayer, values: Values) -> nn.Module:
    """A copy of the layer with `values`, by live name. A merge marks its layer as merged, and may run twice."""

    def visit(_: nn.Module, prefix: str, bare: nn.Module) -> None:
        bare.training = False
        for name in parameters_of(bare):
            if (value := values.get(layer.live_prefix + prefix + name)) is not None:
                parameters_of(bare)[name] = nn.Parameter(value, requires_grad=False)
        for name in buffers_of(bare):
            if (value := values.get(layer.live_prefix + prefix + name)) is not None:
                buffers_of(bare)[name] = value

    return bare_copy(layer.module, visit)


def _merge(layer: AdaptedLayer, planned: set[str], values: Values) -> Values:
    """Changes `values`, which are the transfer's own copies."""
    name, remedy = layer.prefix.removesuffix("."), "Leave out merge=True, and serve the adapter beside its base."
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            merged: Values = unload_layer(_filled(layer, values), merge=True).state_dict()
    except Exception as error:
        cause = f"PEFT cannot merge the adapter of {name} ({type(error).__name__}: {error})."
        raise UnsupportedError(cause, remedy=remedy) from error
    if added := merged.keys() - planned:
        raise UnsupportedError(f"Merging gives {name} a {min(added)}, which the base model lacks.", remedy=remedy)
    return merged
