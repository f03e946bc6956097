"""The one line that rank 0 prints for each checkpoint and each resume."""

from __future__ import annotations

import logging
import sys
from pathlib import Path

from tqdm import tqdm

from dist_tiedsave.core.log import logger
from dist_tiedsave.core.text import printable, size
from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.pipeline.save.contents import Report


def tell_of_save(front_end: FrontEnd, report: Report) -> None:
    figures = _figures(report.step, report.bytes, report.seconds)
    _say(front_end, f"Saved {report.path}: {figures}, training stalled for {report.stall_seconds:.2f} s.")


def tell_of_resume(front_end: FrontEnd, path: Path, step: int, nbytes: int, seconds: float) -> None:
    _say(front_end, f"Resumed {path}: {_figures(step, nbytes, seconds)}.")


def _figures(step: int | None, nbytes: int, seconds: float) -> str:
    return ("" if step is None else f"step {step}, ") + f"{size(nbytes)} in {seconds:.2f} s"


def _say(front_end: FrontEnd, line: str) -> None:
    """Python shows only warnings unless a script sets up logging, and this line is to be seen by default.

    | the framework's logger | our logger                         | the line is |
    |------------------------|------------------------------------|-------------|
    | shows only errors      |                                    | left out    |
    | shows more             | shows INFO, and has a handler      | logged      |
    | shows more             | has been set to a level above INFO | left out    |
    | shows more             | is as it comes                     | printed     |
    """
    if logging.getLogger(front_end.logger).getEffectiveLevel() > logging.WARNING:
        return
    if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
        logger.info("%s", printable(line))
    elif logger.level <= logging.INFO:
        tqdm.write(f"dist-tiedsave: {printable(line)}", file=sys.stderr)  # above any progress bar
