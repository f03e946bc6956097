"""Rebuilds non-persistent buffers, such as rotary frequencies, which no checkpoint holds."""

from __future__ import annotations

from dataclasses import replace

import torch

from dist_tiedsave.compat.modules import non_persistent_buffers_of
from dist_tiedsave.core import views
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines import uninitialized
from dist_tiedsave.engines.initial import InitialValues, placeholder_for
from dist_tiedsave.engines.memory import home_device
from dist_tiedsave.engines.model import DescribedModel, describe_value
from dist_tiedsave.engines.uninitialized import Verdict
from dist_tiedsave.pipeline.load.warm_start.evidence import Emptied, Evidence, can_be_read, own_values
from dist_tiedsave.pipeline.load.warm_start.notes import Note, Notes


def complete(model: DescribedModel, evidence: Evidence, initial: InitialValues, notes: Notes) -> None:
    """Local.

    | a buffer that is               | where its module's code gives values   | where it gives none       |
    |--------------------------------|----------------------------------------|---------------------------|
    | in memory that this load gave  | rebuilt                                | NaN, and named            |
    | in a model that has its values | kept                                   | kept                      |
    | in a model that was emptied    | junk or blank: rebuilt. Chosen: named. | named, unless it was set  |

    An unclear buffer is rebuilt only if the model was surely emptied and the script has set none of the others, since
    that model cannot have worked as it was. Otherwise it is named.
    """
    judged: list[tuple[Verdict, TensorSpec, torch.Tensor]] = []
    for owner, buffers in _in_question(model, evidence).items():
        values = initial.of(owner, buffers)
        for attribute, live in buffers.items():
            tensor, value = replace(describe_value(live), name=_joined(owner, attribute)), values.get(attribute)
            if evidence.memory.is_untouched(live):
                if value is None:
                    notes.add(Note.UNSET, tensor.name)
                views.write(tensor, placeholder_for(tensor) if value is None else value)
            elif can_be_read(tensor):
                ours, is_written = torch.cat(list(own_values(tensor))), evidence.is_written(live)
                if value is not None:
                    judged.append(
                        (uninitialized.judge(ours, _share(tensor, value), is_written=is_written), tensor, value)
                    )
                elif not is_written or uninitialized.has_junk(ours):
                    notes.add(Note.DOUBTFUL, tensor.name)

    # Zeros that are right may be so by chance.
    script_sets_buffers = any(
        verdict is Verdict.CHOSEN or (verdict is Verdict.RIGHT and not uninitialized.is_blank(value))
        for verdict, _, value in judged
    )
    to_rebuild = {Verdict.JUNK, Verdict.BLANK}
    if evidence.emptied is Emptied.SURELY and not script_sets_buffers:
        to_rebuild.add(Verdict.UNCLEAR)
    for verdict, tensor, value in judged:
        if verdict in to_rebuild:
            views.write(tensor, value)
        elif verdict is not Verdict.RIGHT:
            notes.add(Note.DOUBTFUL, tensor.name)


def complete_attributes(model: DescribedModel, initial: InitialValues, notes: Notes) -> None:
    """A tensor that is a plain attribute of its module stays on the meta device, even through `to_empty()`. Local."""
    for owner, module in model.modules.items():
        # One that needs a gradient is computed from parameters at each forward pass, as under weight_norm.
        attributes = [
            attribute
            for attribute, value in vars(module).items()
            if isinstance(value, torch.Tensor) and value.is_meta and not value.requires_grad
        ]
        if not attributes:
            continue
        values = initial.of(owner, attributes)
        for attribute in attributes:
            if attribute in values:
                vars(module)[attribute] = values[attribute].to(home_device(model), copy=True)
            else:
                notes.add(Note.ON_META, _joined(owner, attribute))


def _in_question(model: DescribedModel, evidence: Evidence) -> dict[str, dict[str, torch.Tensor]]:
    """By module and attribute, each buffer once. They are looked up now, as a module's load code may replace one."""
    found: dict[str, dict[str, torch.Tensor]] = {}
    seen = set()
    for owner, module in model.modules.items():
        for attribute, live in non_persistent_buffers_of(module).items():
            if (evidence.emptied or evidence.memory.is_untouched(live)) and live.numel() and id(live) not in seen:
                seen.add(id(live))
                found.setdefault(owner, {})[attribute] = live
    return found


def _share(tensor: TensorSpec, whole: torch.Tensor) -> torch.Tensor:
    flat = whole.contiguous().view(-1)
    return torch.cat([views.select(flat, piece.span, 0).reshape(-1) for piece in tensor.pieces])


def _joined(owner: str, attribute: str) -> str:
    return f"{owner}.{attribute}" if owner else attribute
