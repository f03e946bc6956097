"""CPU memory through which pieces pass: one chunk at a time, or all at once for a background save."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch

from dist_tiedsave.core.log import logger
from dist_tiedsave.core.plan import Plan
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.core.tensors import Piece, TensorSpec
from dist_tiedsave.core.views import copy_in, copy_out, raw_bytes

T = TypeVar("T")

_ALIGNMENT = 64
_ADVICE_BYTES = 1 << 20  # the kernel cuts a longer request short
_LIBC = ctypes.CDLL(None)
_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable

# What CUDA has refused to pin in this process. A refusal can take seconds, so it is not asked again.
_refused: set[str] = set()
_refusing = threading.Lock()
_CHUNKS, _SNAPSHOT = "a transfer buffer", "the memory of a background save"


def wait_for_devices(tensors: Iterable[TensorSpec]) -> None:
    """Lets queued kernels and offloads end, so that side streams and the CPU see final values."""
    if torch.cuda.is_initialized():
        for device in set(_cuda_devices(tensors)) or {torch.cuda.current_device()}:
            torch.cuda.synchronize(device)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device: torch's allocator keeps the scratch memory of a cast apart for every stream that it saw."""
    return torch.cuda.Stream(device)


class Copier:
    """Copies between the CPU and any device, on side streams under CUDA. For one thread.

    A tensor that was made in inference mode can be written only in that mode, and each thread has a mode of its own.
    Any other tensor can be written in it too, so every copy is made there.
    """

    def __init__(self) -> None:
        self._devices: set[torch.device] = set()
        self._fetched: tuple[Piece, torch.Tensor] | None = None

    def data(self, piece: Piece) -> torch.Tensor:
        """A piece that has to be fetched is kept until the next one is asked for."""
        if self._fetched is None or self._fetched[0] is not piece:
            self._fetched = (piece, piece.data)
        return self._fetched[1]

    def to_cpu(self, data: torch.Tensor, low: int, out: torch.Tensor) -> None:
        with torch.inference_mode(), self._stream(data):
            copy_out(data, low, out, non_blocking=data.is_cuda)

    def all_to_cpu(self, data: torch.Tensor, out: torch.Tensor) -> None:
        """A cast or a gather needs scratch memory on the device, so it goes in chunks."""
        with torch.inference_mode(), self._stream(data):
            if data.dtype == out.dtype and data.is_contiguous():
                out.copy_(data.view(-1), non_blocking=data.is_cuda)
                return
            step = CHUNK // out.itemsize
            for low in range(0, len(out), step):
                copy_out(data, low, out[low : low + step], non_blocking=data.is_cuda)

    def from_cpu(self, data: torch.Tensor, low: int, values: torch.Tensor) -> None:
        with torch.inference_mode(), self._stream(data):
            copy_in(data, low, values, non_blocking=data.is_cuda)

    def finish(self) -> None:
        for device in self._devices:
            _side_stream(device).synchronize()

    @contextmanager
    def _stream(self, data: torch.Tensor) -> Iterator[None]:
        if not data.is_cuda:
            yield
            return
        self._devices.add(data.device)
        with torch.cuda.device(data.device), torch.cuda.stream(_side_stream(data.device)):
            yield


class Buffer:
    """One chunk, handed out in consecutive parts. Under CUDA it is pinned, and torch's allocator reuses it."""

    def __init__(self, device: int | None) -> None:
        self._device = device
        self._bytes: torch.Tensor | None = None
        self._used = 0

    def clear(self) -> None:
        self._used = 0

    def take(self, nbytes: int) -> torch.Tensor:
        if self._bytes is None:
            self._bytes = _new_chunk(self._device)
        self._used += nbytes
        return self._bytes[self._used - nbytes : self._used]

    def taken(self) -> torch.Tensor:
        assert self._bytes is not None
        return self._bytes[: self._used]


def batches(items: Iterable[T], nbytes_of: Callable[[T], int], most: int = CHUNK) -> Iterator[list[T]]:
    """Groups consecutive items so that each group has at `most` so many bytes. The default is one Buffer."""
    batch: list[T] = []
    room = most
    for item in items:
        nbytes = nbytes_of(item)
        if nbytes > room:
            yield batch
            batch, room = [], most
        batch.append(item)
        room -= nbytes
    if batch:
        yield batch


def _new_chunk(device: int | None) -> torch.Tensor:
    if device is not None and _CHUNKS not in _refused:
        try:
            # Pinning on a new thread would otherwise open a context on GPU 0 from every rank.
            with torch.cuda.device(device):
                return torch.empty(CHUNK, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError as error:
            _give_up_pinning(_CHUNKS, device, str(error).partition("\n")[0])
    return torch.empty(CHUNK, dtype=torch.uint8, device="cpu")


def _give_up_pinning(what: str, device: int, cause: str) -> None:
    """Notes a refusal, and warns once. Copies through pageable memory are correct, only slower."""
    _clear_last_error(device)
    with _refusing:
        if not _refused:
            logger.warning(
                "CUDA could not pin %s (%s). Pageable memory is used from now on, which is slower. "
                "Check the free CPU memory, and the limit on locked memory (`ulimit -l`).",
                what,
                cause,
            )
        _refused.add(what)


def _clear_last_error(device: int) -> None:
    """CUDA keeps a failed call's error for the thread, and torch would blame it on the user's next kernel.

    torch has no binding for cudaGetLastError, which clears it, but calls that after each launch. So a kernel of ours
    takes the blame. It must fill with ones, because zeros need no kernel.
    """
    with suppress(RuntimeError):
        torch.ones(1, device=torch.device("cuda", device))


def cuda_device(tensors: Iterable[TensorSpec]) -> int | None:
    return next(_cuda_devices(tensors), None) if torch.cuda.is_initialized() else None


def _cuda_devices(tensors: Iterable[TensorSpec]) -> Iterator[int]:
    sources = (piece.source for tensor in tensors for piece in tensor.pieces)
    return (data.get_device() for data in sources if isinstance(data, torch.Tensor) and data.is_cuda)


def as_bytes(copier: Copier, piece: Piece, low: int, count: int, dtype: torch.dtype, spare: Buffer) -> torch.Tensor:
    """Elements of a piece as bytes: its own memory if possible, or else a copy that `copier.finish()` completes."""
    data = copier.data(piece)
    out = raw_bytes(data, low, count, dtype)
    if out is None:
        out = spare.take(count * dtype.itemsize)
        copier.to_cpu(data, low, out.view(dtype))
    return out


def read_ahead(piece: Piece, low: int, count: int) -> None:
    """Starts the disk on elements that may lie in a mapped file. Page faults alone would fetch them in small steps."""
    data = piece.source
    if isinstance(data, torch.Tensor) and data.is_cpu and data.is_contiguous():
        start, stop = (data.data_ptr() + index * data.itemsize for index in (low, low + count))
        for at in range(start - start % mmap.PAGESIZE, stop, _ADVICE_BYTES):
            _LIBC.madvise(ctypes.c_void_p(at), ctypes.c_size_t(min(_ADVICE_BYTES, stop - at)), mmap.MADV_WILLNEED)


class CpuMemory:
    """The memory of background saves. It is kept between them, because new pages cost more than the copy."""

    def __init__(self) -> None:
        self._bytes: torch.Tensor | None = None
        self._unpin: weakref.finalize[..., CpuMemory] | None = None
        self._process = os.getpid()

    def reserve(self, nbytes: int, device: int | None) -> torch.Tensor:
        """At least `nbytes`. Given a CUDA device, they are pinned if that is possible."""
        # A forked child has this object, but not its pages.
        if self._bytes is None or self._process != os.getpid() or len(self._bytes) < nbytes:
            self.release()
            pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
            # Forking a data loader would make every page fault again at the next save.
            for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
                with suppress(AttributeError, OSError):
                    pages.madvise(getattr(mmap, advice))
            self._bytes, self._process = torch.frombuffer(pages, dtype=torch.uint8), os.getpid()
        if device is not None and self._unpin is None and _pin(self._bytes, device):
            self._unpin = weakref.finalize(self, _unpin, self._bytes, device, self._process)
            self._unpin.atexit = False  # a save may still be reading it then
        return self._bytes

    def release(self) -> None:
        if self._unpin:
            self._unpin()
        self._bytes = self._unpin = None


def _pin(pages: torch.Tensor, device: int) -> bool:
    """Pins in place, since torch's pinned allocator would round the size up to a power of two."""
    if _SNAPSHOT in _refused:
        return False
    cudart = torch.cuda.cudart()
    with torch.cuda.device(device):
        status = cudart.cudaHostRegister(pages.data_ptr(), len(pages), _FOR_ALL_DEVICES)
    if int(status) != 0:
        _give_up_pinning(_SNAPSHOT, device, cudart.cudaGetErrorString(status))
    return int(status) == 0


def _unpin(pages: torch.Tensor, device: int, process: int) -> None:
    if process == os.getpid():
        with torch.cuda.device(device):
            status = torch.cuda.cudart().cudaHostUnregister(pages.data_ptr())
        if int(status) != 0:
            _clear_last_error(device)


def _places(tensors: Iterable[TensorSpec]) -> tuple[dict[tuple[Piece, torch.dtype], int], int]:
    """Where the copy of each piece lies, and the size of them all."""
    offsets: dict[tuple[Piece, torch.dtype], int] = {}
    total = 0
    for tensor in tensors:
        for piece in tensor.pieces:
            if offsets.setdefault((piece, tensor.dtype), total) == total:
                total += -(-piece.span.size * tensor.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    return offsets, total


def reserve_snapshot(plan: Plan, kept: CpuMemory, supplied: Callable[[TensorSpec], bool], more: int) -> None:
    """Gets the pages for a snapshot and `more` bytes, so that a lack of them shows now and the first save is quick."""
    tensors = [tensor for tensor in plan.sources() if supplied(tensor)]
    kept.reserve(_places(tensors)[1] + more, cuda_device(plan.sources()))[:: mmap.PAGESIZE] = 0


def snapshot(plan: Plan, kept: CpuMemory, supplied: Callable[[TensorSpec], bool], tick: Callable[[], None]) -> Plan:
    """The same plan, reading from a CPU copy of the pieces that this rank supplies."""
    tensors = [tensor for tensor in plan.sources() if supplied(tensor)]
    offsets, total = _places(tensors)
    memory, copier = kept.reserve(total, cuda_device(tensors)), Copier()
    copies = {}
    for (piece, dtype), offset in offsets.items():
        copy = memory[offset : offset + piece.span.size * dtype.itemsize].view(dtype)
        copier.all_to_cpu(piece.data, copy)
        copies[piece, dtype] = Piece(piece.span, copy)
        tick()
    copier.finish()
    return plan.with_sources(
        lambda t: t.but(pieces=tuple(copies[piece, t.dtype] for piece in t.pieces) if supplied(t) else ())
    )
