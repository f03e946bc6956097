"""The progress bar of a long save."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_DELAY_SECONDS = 2.0


@contextmanager
def progress_bar(title: str, total: int, show: bool | None) -> Iterator[Callable[[int], object]]:
    """With `show=None`, the bar appears on a terminal only, and only once the work has taken a while."""
    if show is False:
        yield int
        return
    with tqdm(
        desc=title,
        total=total,
        unit="B",
        unit_scale=True,
        leave=bool(show),
        disable=None if show is None else False,
        delay=0 if show else _DELAY_SECONDS,
    ) as bar:
        yield bar.update
