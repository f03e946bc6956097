"""Adds the figures of the last checkpoint to Trainer's next log, and so to TensorBoard, W&B and the rest."""

from __future__ import annotations

from typing import Any

from dist_tiedsave.hooks.trainer.shared import Hooked


def log(ours: Hooked, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
    report = ours.saver.commits.last
    if report is None or report is ours.shared.logged:
        ours.stock.log(logs, *args, **kwargs)
        return
    ours.shared.logged = report
    figures = {
        "checkpoint_seconds": round(report.seconds, 4),
        "checkpoint_stall_seconds": round(report.stall_seconds, 4),
        "checkpoint_bytes": report.bytes,
    }
    with_figures = {**logs, **figures}
    ours.stock.log(with_figures, *args, **kwargs)
    # The caller's dict is what evaluate() and train() return. Stock adds the epoch to it.
    logs.update({key: value for key, value in with_figures.items() if key not in figures})
