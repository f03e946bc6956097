"""How a DeepSpeed engine writes and gathers for its own checkpoints."""

from __future__ import annotations

from typing import Any

from dist_tiedsave.compat.base import need


def writing_methods(engine: Any) -> list[tuple[Any, str]]:
    """The methods, each with its owner, that touch the disk between the collectives of save_checkpoint."""
    methods = [(engine, "_copy_recovery_script")]
    if (writer := _writer(engine)) is not None:
        methods += [(writer, "makedirs"), (writer, "save")]
    for owner, name in methods:
        need(owner, name, library="deepspeed")
    # DeepSpeed 0.18 writes `latest` inside save_checkpoint itself. If this is absent, only that file goes unguarded.
    return [*methods, (engine, "_write_latest_tag")] if hasattr(engine, "_write_latest_tag") else methods


def finish_writing(engine: Any) -> None:
    """The decoupled writer is another process, for which the engine would wait only at its next step. Collective."""
    if (writer := _writer(engine)) is not None and need(writer, "is_decoupled", library="deepspeed")():
        need(engine, "_commit_decoupled_checkpoint", library="deepspeed")()


def _writer(engine: Any) -> Any:
    """DeepSpeed 0.18 leaves it None under ZeRO-3 with no optimizer."""
    return need(engine, "checkpoint_engine", library="deepspeed")


def gathers_its_slices(engine: Any) -> bool:
    """Of DeepSpeed's kinds of model parallelism, stock code can put the whole model together only under AutoTP."""
    return bool(engine.autotp_size() > 1 and not engine.has_moe_layers)


def state_of_its_own(engine: Any) -> str | None:
    """Why only the engine's own files can hold its state, beyond its weights and its optimizer."""
    if engine.curriculum_learning_enabled():
        return "DeepSpeed's curriculum learning keeps a place in the data"
    if engine.random_ltd_enabled():
        return "DeepSpeed's random token dropping keeps a schedule"
    return None
