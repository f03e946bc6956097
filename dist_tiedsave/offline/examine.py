"""Compares a checkpoint's tensors with its config: what is there, what is tied, and what is wrong."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.names import WRAPPER_ATTRIBUTES
from dist_tiedsave.core.stored import Stored
from dist_tiedsave.core.tensors import Source, TensorSpec
from dist_tiedsave.core.ties import Tie, confirm_ties, identity
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.findings import Finding
from dist_tiedsave.offline.architecture import Architecture, NoArchitectureError, find_architecture, is_diffusers_config
from dist_tiedsave.storage import disk

_REPAIR = "Run `dist-tiedsave repair`."
_NO_RESCUE = "The values are not in these files. Use the engine's own checkpoint, or an earlier one."
_WITHOUT_THEM = (
    "If the model does without their values, as when only training uses them, `dist-tiedsave repair` writes all the "
    "others, and load_model takes those with strict=False. Otherwise use an earlier checkpoint."
)
_FEW = 0.1
# Findings about values that no repair can bring back.
LOSSES = ("placeholder", "missing", "misshapen")


@dataclass
class Examined:
    # By the model's names where there is an architecture, with every alias that can be proved.
    ties: list[Tie] = field(default_factory=list)
    # Tensors that keep their names: already fused or split as files hold them, or unknown to the model.
    others: list[TensorSpec] = field(default_factory=list)
    architecture: Architecture | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Frozen parameters were left out, so it is not a whole model.
    partial: bool = False
    # It is a diffusers model, whose files have other names.
    is_diffusers: bool = False
    # Each alias that was checked, with its source and what was found.
    checked: list[tuple[str, str, str]] = field(default_factory=list)


def read_config(folders: Sequence[Path]) -> dict[str, Any] | None:
    folder = next((folder for folder in folders if disk.exists(folder / "config.json")), None)
    if folder is None:
        return None
    config = disk.read_json(folder / "config.json")
    # Many embedding models still name the class with a head that they began as, which their loader never builds.
    if _is_loaded_without_head(folder) and "For" in str(config.get("architectures")):
        del config["architectures"]
    return config


def _is_loaded_without_head(folder: Path) -> bool:
    path = folder / "sentence_bert_config.json"
    return disk.exists(path) and disk.read_json(path).get("transformer_task") in (None, "feature-extraction")


def examine(
    checkpoint: Checkpoint, config: dict[str, Any] | None, *, elsewhere: str = "", never_built: Sequence[str] = ()
) -> Examined:
    """Names and ties the tensors as the config's model would, and lists what is wrong with them.

    `elsewhere` names another copy of the weights, from which lost ones could be recovered. `never_built` are tensors
    of the config's class that this model was made without.
    """
    result = Examined(partial=checkpoint.partial, is_diffusers=is_diffusers_config(config))
    rescue = f"Rebuild the model with `dist-tiedsave consolidate`, from {elsewhere}." if elsewhere else _NO_RESCUE
    tensors = _without_prefixes(checkpoint.tensors, result)
    try:
        if config is None:
            raise NoArchitectureError("there is no config.json")
        result.architecture = find_architecture(config, tensors)
    except NoArchitectureError as reason:
        result.notes.append(f"Names and shapes were not checked against a model, because {reason}.")

    empty = _placeholders(tensors, result.architecture)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in empty}
    if result.architecture:
        present = _fit_to_model(result, tensors, checkpoint.left_out, [*empty, *never_built], rescue)
        empty = [name for name in empty if name not in present]
    else:
        result.ties = confirm_ties(tensors.values(), {})
        result.checked = [(t.name, tie[0].name, "stored once") for tie in result.ties for t in tie[1:]]
        if elsewhere and not checkpoint.tensors:
            cause = "The model was saved under ZeRO-3 without gathering its parameters."
            result.findings.append(Finding("missing", (), "It holds no tensors.", cause, rescue))
    if checkpoint.may_lack:
        result.findings = _with_absent_rank(result, checkpoint.may_lack)
    if result.partial:
        result.notes.append("It was saved without frozen parameters. Load it into its base model with load_model.")
    if empty:
        problem = f"{len(empty)} tensors are empty."
        cause = "They are ZeRO-3 placeholders: the model was saved without gathering its parameters."
        result.findings.insert(0, Finding("placeholder", tuple(empty), problem, cause, rescue))
    return result


def _with_absent_rank(result: Examined, file: str) -> list[Finding]:
    """For files that do not tell how many ranks wrote them."""
    if result.architecture is None:
        problem, cause = (
            "Nothing proves that all pieces are here.",
            f"The files do not tell whether there was a {file}.",
        )
        remedy = "Give the model's config.json, in the folder or with --config, or load it with load_model."
        return [*result.findings, Finding("missing", (file,), problem, cause, remedy)]
    cause, remedy = f"Either {file} is missing, or the config is of another model.", "Copy in every node's files."
    return [replace(f, cause=cause, remedy=remedy) if f.kind in LOSSES else f for f in result.findings]


def _placeholders(tensors: dict[str, TensorSpec], architecture: Architecture | None) -> list[str]:
    """The names of the empty tensors, except for those that are empty in the model too."""
    expected = architecture.tensors if architecture else {}
    empty = (name for name, tensor in tensors.items() if tensor.shape == (0,) and not tensor.problem)
    return [name for name in empty if name not in expected or expected[name].numel]


def _fit_to_model(
    result: Examined, tensors: dict[str, TensorSpec], left_out: set[str], excused: list[str], rescue: str
) -> set[str]:
    """Fills in `result`, and returns the model's names that have values. Those in `excused` may be missing."""
    architecture = result.architecture
    assert architecture
    try:
        sources, unexpected = architecture.sources(tensors)
    except MismatchError as error:
        result.findings.append(Finding("misshapen", (), str(error), "Parts of a fused tensor are lost.", rescue))
        result.others = list(tensors.values())
        return set()
    if unexpected:
        result.notes.append(f"{architecture.name} has no use for {len(unexpected)} tensors, such as {unexpected[0]}.")
    present = _name_and_tie(architecture, tensors, sources, left_out, result)
    misfits = list(_misfits(architecture, sources, excused, rescue))
    result.partial &= any(finding.kind == "missing" for finding in misfits)
    result.findings += [finding for finding in misfits if not (result.partial and finding.kind == "missing")]
    return present


def plain_names(tensors: Iterable[str]) -> dict[str, str]:
    """Maps each name to its form without the prefixes of DDP and the like. If two would be the same, none changes.

    A layer can really be called `module`, so that is removed only from the front of every name.
    """
    marks = WRAPPER_ATTRIBUTES - {"module"}
    names = {name: ".".join(part for part in name.split(".") if part not in marks) for name in tensors}
    while names and all(name.startswith("module.") for name in names.values()):
        names = {old: new.removeprefix("module.") for old, new in names.items()}
    return names if len(set(names.values())) == len(names) else {name: name for name in names}


def _without_prefixes(tensors: dict[str, TensorSpec], result: Examined) -> dict[str, TensorSpec]:
    names = plain_names(tensors)
    changed = tuple(old for old, new in names.items() if old != new)
    if not changed:
        return tensors
    problem = f"{len(changed)} names have a wrapper's prefix, so loaders will not find them."
    cause = "The state dict was taken from DDP, FSDP, torch.compile or activation checkpointing, not from the model."
    result.findings.append(Finding("prefix", changed, problem, cause, _REPAIR))
    return {names[old]: replace(tensor, name=names[old]) for old, tensor in tensors.items()}


def _name_and_tie(
    architecture: Architecture,
    tensors: dict[str, TensorSpec],
    sources: dict[str, Source],
    left_out: set[str],
    result: Examined,
) -> set[str]:
    """Gives tensors the model's names and adds the aliases that the config proves. Returns the names that result."""
    expected, declared = architecture.tensors, architecture.declared
    stored = {name: source.name for name, source in sources.items() if isinstance(source, Stored)}
    given = {name: replace(tensors[old], name=name, kind=expected[name].kind) for name, old in stored.items()}
    result.others = [tensors[name] for name in tensors.keys() - stored.values()]
    by_source = {declared.get(name, name): tensor for name, tensor in given.items()}
    by_source |= {name: tensor for name, tensor in given.items() if name not in declared}
    live = {
        name: given.get(name) or replace(by_source[declared.get(name, name)], name=name)
        for name in expected
        if declared.get(name, name) in by_source
    }
    result.ties = confirm_ties(live.values(), {name: declared.get(name, name) for name in live})

    # In a safetensors folder, only an alias that the config declares may be absent.
    in_files = {name for name, old in stored.items() if old not in left_out}
    if dropped := tuple(name for name in live if name not in in_files and declared.get(name) not in in_files):
        problem = f"{len(dropped)} tensors are stored only under another name, where a loader may not look."
        cause = "The saver kept one name of a shared tensor, and not the one that the config needs."
        result.findings.append(Finding("dropped alias", dropped, problem, cause, _REPAIR))
    _check_declared_ties(architecture, live, result)
    return set(live)


def _check_declared_ties(architecture: Architecture, live: dict[str, TensorSpec], result: Examined) -> None:
    tie_of = {tensor.name: tie for tie in result.ties for tensor in tie}
    differing: list[str] = []
    for alias, source in architecture.declared.items():
        if alias not in live or source not in live:
            continue
        state = "stored once" if identity(live[alias]) == identity(live[source]) else "stored twice, equal"
        if tie_of[alias] is not tie_of[source]:
            state = "different"
            differing += [alias, source]
        result.checked.append((alias, source, state))
    if differing and not architecture.can_be_untied():
        result.notes.append(
            f"{differing[0]} and {differing[1]} differ, and this model's config cannot say so. "
            "transformers 5 loads both; other readers may tie them."
        )
    elif differing:
        problem = "The config says tied, but the weights differ. A reader that ties them loses the head."
        cause = "The head was trained apart from the embedding, or merged from an adapter."
        result.findings.append(Finding("tie flag", tuple(differing), problem, cause, _REPAIR))


def _misfits(
    architecture: Architecture, sources: dict[str, Source], excused: list[str], rescue: str
) -> Iterator[Finding]:
    expected = architecture.tensors
    if missing := tuple(name for name in architecture.missing(sources) if name not in excused):
        problem = f"{len(missing)} of {architecture.name}'s {len(expected)} tensors are missing."
        cause = (
            'The saver took tensors that share memory for one, and said "Removed shared tensor": ZeRO 1 and 2 keep '
            "all parameters in one buffer. Or the config is of another model."
        )
        # Of each of ZeRO's buffers such a saver keeps one tensor, so few losses have another cause.
        is_few = len(missing) < len(expected) * _FEW and rescue == _NO_RESCUE
        if is_few:
            cause = "The model was saved without them, as by another class or release. from_pretrained makes them anew."
        yield Finding("missing", missing, problem, cause, _WITHOUT_THEM if is_few else rescue)
    if wrong := tuple(name for name, source in sources.items() if source.shape != expected[name].shape):
        shapes = f"{wrong[0]} is {sources[wrong[0]].shape}, not {expected[wrong[0]].shape}"
        cause = "The embeddings were resized and the config was not, or these are one rank's shards."
        problem = f"{len(wrong)} tensors are misshapen: {shapes}."
        yield Finding("misshapen", wrong, problem, cause, "Correct the config.")
