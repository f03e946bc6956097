"""Copies whole files through a fetcher, and so from another rank or a bucket."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch

from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.core.views import memory
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.stores.protocol import Output
from dist_tiedsave.transfer.cpu_memory import Copier
from dist_tiedsave.transfer.scatter import Fetcher, Read


def download(fetcher: Fetcher, files: Sequence[tuple[str, int]], folder: Path) -> None:
    """Copies files, each given with its size, into `folder`. Each is opened once, since some mounts cannot append."""
    small = []
    for name, size in files:
        disk.make_folder((folder / name).parent)
        if 0 < size <= CHUNK:
            small.append(Read(name, 0, size, functools.partial(_write_whole, folder / name)))
            continue
        with closing(disk.create(folder / name, size)) as output:
            reads = (
                Read(name, offset, min(CHUNK, size - offset), functools.partial(_write_part, output, offset))
                for offset in range(0, size, CHUNK)
            )
            fetcher.run(reads, threads=1)
            output.finish(sync=False)
    fetcher.run(small, threads=1)


def _write_whole(path: Path, data: torch.Tensor, _: Copier) -> None:
    disk.write_bytes(path, bytes(memory(data)))


def _write_part(output: Output, offset: int, data: torch.Tensor, _: Copier) -> None:
    output.write([memory(data)], offset)
