"""Chooses which of a model's tensors a save writes, and arranges them into sets of files."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace

import torch

from dist_tiedsave.compat.deepspeed import full_numel, is_partitioned
from dist_tiedsave.compat.peft import is_adapted_layer, is_in_a_layer
from dist_tiedsave.core.errors import UnsupportedError, UsageError, abbreviate
from dist_tiedsave.core.names import model_names_for
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.tensors import TensorSet, TensorSpec, cast
from dist_tiedsave.core.ties import Tie, confirm_ties, find_ties, identity
from dist_tiedsave.engines.adalora import allocator_state
from dist_tiedsave.engines.initial import as_constructed
from dist_tiedsave.engines.model import DescribedModel, describe_values
from dist_tiedsave.engines.slots import NotPortableError
from dist_tiedsave.layouts import has_adapters, is_diffusers, is_peft, is_transformers, layout_to_save
from dist_tiedsave.layouts.plain import Arranged, Layout, Lead, keep_once
from dist_tiedsave.pipeline import joining
from dist_tiedsave.pipeline.save.contents import Contents, ModelConfigs
from dist_tiedsave.transfer.team import Team

# What resuming needs and the layout has no place for, such as the layer norms trained beside an adapter.
UNLISTED = "unlisted/model"


@dataclass(frozen=True)
class Weights:
    model: DescribedModel
    layout: Layout
    tensors: list[TensorSpec]
    # The tensors are the caller's copies, so the model's ties have to be checked against their bytes.
    are_copies: bool = False
    partial: bool = False
    is_merged: bool = False

    @property
    def is_sharded(self) -> bool:
        return self.are_shares or any(tensor.sharding for tensor in self.tensors)

    @property
    def are_shares(self) -> bool:
        """Whether other ranks may have tensors that this one knows nothing of."""
        return self.model.is_split_over_ranks and not self.are_copies


def choose_weights(
    model: DescribedModel,
    options: Options,
    state_dict: Mapping[str, object] | None = None,
    optimized: Collection[Hashable] = (),
    changing: Collection[str] = (),
) -> Weights:
    """The tensors to write, in the dtypes to write. Local.

    `trainable_only` keeps the frozen parameters whose keys are in `optimized`, or whose names are in `changing`.
    """
    layout = _merged_layout(model) if options.merge else layout_to_save(model.bare, model.skeleton)
    if state_dict is not None:
        tensors = _from_state_dict(model, state_dict)
    else:
        tensors = list(model.tensors.values())
        if options.dtype is not None and options.dtype.itemsize >= torch.float32.itemsize:
            tensors = _from_masters(model, tensors)
    if options.merge:
        if absent := model.tensors.keys() - {tensor.name for tensor in tensors}:
            raise UsageError(
                f"Merging the adapter needs every tensor, and state_dict= lacks {abbreviate(sorted(absent), 3)}. "
                "Leave out state_dict=, or save the PeftModel."
            )
        # The layout casts, once it has merged.
        return Weights(model, layout, tensors, state_dict is not None, is_merged=True)
    kept = tensors
    # An adapter is already without its base, and PEFT has to see all names to choose it.
    if options.trainable_only and layout.stems() == ["model"]:
        kept = [t for t in tensors if not _is_frozen(t) or t.key in optimized or t.name in changing]
    if len(kept) == len(tensors) and (reason := layout.refusal()):
        raise UnsupportedError(
            f"This model cannot be saved whole: {reason}.", remedy="Use save_pretrained, or trainable_only=True."
        )
    kept = [cast(tensor, options.dtype) for tensor in kept]
    return Weights(model, layout, kept, state_dict is not None, len(kept) < len(tensors))


def _is_frozen(tensor: TensorSpec) -> bool:
    return tensor.is_parameter and not tensor.trainable


def choose_export(model: DescribedModel, options: Options, state_dict: Mapping[str, object] | None = None) -> Weights:
    """As `choose_weights`, for a folder that from_pretrained has to open as the live model. Local."""
    weights = choose_weights(model, options, state_dict)
    if options.merge or weights.partial or not _has_names_that_its_class_lacks(weights):
        return weights
    from dist_tiedsave.pipeline.export.merging import BothFormsLayout

    merging = choose_weights(model, replace(options, merge=True, trainable_only=False), state_dict)
    return replace(merging, layout=BothFormsLayout(model.skeleton(), _outside_state_dict(model), UNLISTED))


def _has_names_that_its_class_lacks(weights: Weights) -> bool:
    """PEFT changes a model in place, so the base that the user still holds has the adapter's layers and names."""
    model = weights.model.bare
    if not (is_transformers(model) or is_diffusers(model)) or has_adapters(model):
        return False
    # A state_dict= in which the script has already renamed them is written as it is.
    if not _has_pefts_layers(model) or not any(is_in_a_layer(tensor.name) for tensor in weights.tensors):
        return False
    if type(model).__module__.startswith(("transformers.models.", "diffusers.models.")):
        return True
    # Some classes add the layers in their constructor, and then from_pretrained looks for the live names.
    constructed = as_constructed(weights.model.skeleton())
    return constructed is not None and not _has_pefts_layers(constructed)


def _has_pefts_layers(model: torch.nn.Module) -> bool:
    return any(is_peft(module) or is_adapted_layer(module) for module in model.modules())


def _merged_layout(model: DescribedModel) -> Layout:
    if not _has_pefts_layers(model.bare):
        raise UsageError(f"This {type(model.bare).__name__} has no PEFT adapter to merge. Leave out merge=True.")
    from dist_tiedsave.pipeline.export.merging import MergedLayout

    return MergedLayout(model.skeleton(), _outside_state_dict(model))


def _outside_state_dict(model: DescribedModel) -> dict[str, TensorSpec]:
    values = [*model.bare.named_parameters(remove_duplicate=False), *model.bare.named_buffers(remove_duplicate=False)]
    return {n: replace(model.objects[id(value)], name=n) for n, value in values if n not in model.tensors}


@dataclass(frozen=True)
class ModelFiles:
    """What is written of one model, before it is known into which folder of the checkpoint."""

    arranged: Arranged
    sets: list[TensorSet]
    partial: bool

    def contents(self, folder: str = "") -> Contents:
        sets = [replace(tensor_set, stem=posixpath.join(folder, tensor_set.stem)) for tensor_set in self.sets]
        if self.partial:
            # With a config beside it, from_pretrained would fill the frozen weights with noise and carry on.
            return Contents(sets)
        return Contents(sets, [ModelConfigs(folder, sets[0].stem, self.arranged)])


def model_contents(team: Team, weights: Weights, options: Options) -> Contents:
    """The contents of an export. Collective."""
    return arrange_files(team, weights, options, team.lead).contents()


def arrange_files(team: Team, weights: Weights, options: Options, lead: Lead, *, to_resume: bool = False) -> ModelFiles:
    """Decides the ties and the names on disk. Collective."""
    if weights.model.split and not weights.are_copies:
        tensors = joining.to_write(team, weights.tensors, joining.embeddings_of(weights.model))
        weights = replace(weights, tensors=tensors, partial=team.decide(weights.partial, any))
    ties = _ties(team, weights)
    arranged = weights.layout.arrange(ties, options, lead)
    sets = [replace(tensor_set, partial=weights.partial) for tensor_set in arranged.sets]
    if to_resume:
        unlisted = [tie for tie in ties if _is_unlisted(tie, arranged)]
        unlisted += [[tensor] for tensor in allocator_state(weights.model)]
        if unlisted:
            sets.append(replace(keep_once(unlisted, Options()), stem=UNLISTED))
    return ModelFiles(arranged, sets, weights.partial)


def _is_unlisted(tie: Tie, arranged: Arranged) -> bool:
    """Whether the layout leaves it out, although a resume needs it."""
    if not all(tensor.name in arranged.left_out for tensor in tie):
        return False
    is_state = any(t.trainable or t.kind == "buffer" or t.is_extra_state for t in tie)
    return is_state or any(tensor.name in arranged.needed_to_resume for tensor in tie)


def loose_tensors(values: Mapping[str, object], options: Options) -> TensorSet:
    """The set for a dict of tensors that belongs to no model."""
    tensors = describe_values(values)
    for tensor in tensors:
        value = values[tensor.name]
        if tensor.sharding or (is_partitioned(value) and full_numel(value) != tensor.numel):
            raise UnsupportedError(f"{tensor.name} is sharded over ranks. Call save_model on every rank.")
    return keep_once(find_ties(tensors), options)


def _ties(team: Team, weights: Weights) -> list[Tie]:
    if not weights.are_copies:
        return find_ties(weights.tensors)
    claimed = {name: identity(tensor) for name, tensor in weights.model.tensors.items()}
    order = {name: index for index, name in enumerate(claimed)}
    tensors = sorted(weights.tensors, key=lambda tensor: order.get(tensor.name, len(order)))
    return confirm_ties(tensors, claimed, lambda same: team.decide(same, all))


def _from_masters(model: DescribedModel, tensors: list[TensorSpec]) -> list[TensorSpec]:
    if all(t.dtype.itemsize >= torch.float32.itemsize or not t.trainable for t in tensors):
        return tensors
    try:
        masters = model.masters()
    except NotPortableError as error:
        raise UnsupportedError(
            f"The master weights cannot be read, because {error}.", remedy="Leave out dtype=."
        ) from error
    return [
        t.with_values_of(master) if (master := masters.get(t.key)) and master.dtype.itemsize > t.dtype.itemsize else t
        for t in tensors
    ]


def _from_state_dict(model: DescribedModel, state_dict: Mapping[str, object]) -> list[TensorSpec]:
    given = describe_values(state_dict)
    if not given and model.tensors:
        raise UsageError("state_dict= is empty. Leave it out, and call save_model on every rank.")
    names = model_names_for(state_dict, model.tensors)
    tensors = []
    for tensor in given:
        live = model.tensors.get(names[tensor.name])
        if live is None:
            tensors.append(replace(tensor, trainable=True))
            continue
        must_fit = live.kind == "parameter" and not model.parallelism
        if must_fit and not tensor.problem and tensor.shape != live.shape:
            cause = "a ZeRO-3 placeholder" if not tensor.numel else "one rank's shard, or another model's"
            tensor = tensor.refused(
                f"has shape {tensor.shape} but the model expects {live.shape}",
                f"It looks like {cause}: leave out state_dict= and call save_model on every rank.",
            )
        tensors.append(replace(tensor, name=live.name, kind=live.kind, trainable=live.trainable))
    return tensors
