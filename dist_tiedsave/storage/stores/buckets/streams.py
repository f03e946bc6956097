"""One object that is being uploaded or downloaded."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.storage.stores.buckets.failures import RequestError, explain, note_giving_up, request
from dist_tiedsave.storage.stores.buckets.library import obstore
from dist_tiedsave.storage.stores.buckets.reading import head, read
from dist_tiedsave.storage.stores.buckets.s3_parts import S3Parts

# S3 takes 10,000 parts of at least 5 MiB, and R2 wants all but the last of one size.
_MOST_PARTS = 10_000
_PARTS_IN_FLIGHT, _BYTES_IN_FLIGHT = 8, 96 << 20
_RANGE_NOT_SATISFIABLE = 416


class Upload:
    """Sends parts in parallel, while the caller makes the next. Nothing shows in the bucket until `finish`."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._written = path, 0
        self._part = max(CHUNK, -(-size // _MOST_PARTS))
        # An object of one part is sent in one request.
        self._first_part = bytearray()
        self._parts: S3Parts | _ObstoreParts | None = None
        self._earlier: tuple[int, str | None] | None = None

    def write(self, buffers: Sequence[memoryview], offset: int) -> None:
        assert offset == self._written
        # A copy, because the caller fills its buffers again while parts are on their way.
        data = b"".join(buffers)
        self._written += len(data)
        if self._parts is not None:
            self._parts.write(data)
            return
        self._first_part += data
        if self._written > self._part:
            self._earlier = self._size_and_tag()
            data, self._first_part = bytes(self._first_part), bytearray()
            self._begin(data)

    def _begin(self, data: bytes) -> None:
        in_flight = max(2, min(_PARTS_IN_FLIGHT, _BYTES_IN_FLIGHT // self._part))
        parts = S3Parts(self._path, self._part, in_flight)
        if parts.begin():
            self._parts = parts
            parts.write(data)
        else:
            self._parts = _ObstoreParts(self._path, self._part, in_flight, data)

    def finish(self, *, sync: bool) -> None:
        if self._parts is None:
            whole, self._first_part = bytes(self._first_part), bytearray()
            request(self._path, "write", lambda client, key: obstore().put(client, key, whole, use_multipart=False))
            return
        try:
            self._parts.finish()
        except RequestError as error:
            # The answer to the last request was cut off, or it was lost and the repeat found the upload ended.
            is_lost = error.status is None or error.code == "NoSuchUpload"
            if not (is_lost and self._has_arrived()):
                raise
        self._parts = None

    def close(self) -> None:
        """Aborts an upload that was not finished, since its parts would be billed for ever."""
        if self._parts is not None:
            parts, self._parts = self._parts, None
            parts.abort()

    def _has_arrived(self) -> bool:
        found = self._size_and_tag()
        return found is not None and found != self._earlier and found[0] == self._written

    def _size_and_tag(self) -> tuple[int, str | None] | None:
        with suppress(FileNotFoundError):
            found = head(self._path)
            return found["size"], found["e_tag"]
        return None


class _ObstoreParts:
    """A multipart upload through obstore's writer, which alone decides whether a part is sent again."""

    def __init__(self, path: Path, part_size: int, in_flight: int, first_data: bytes) -> None:
        def begin(client: Any, key: str) -> Any:
            writer = obstore().open_writer(client, key, buffer_size=part_size, max_concurrency=in_flight)
            writer.write(first_data)  # this sends the request that begins the upload, which obstore does not repeat
            return writer

        self._path, self._writer = path, request(path, "write", begin)

    def write(self, data: bytes) -> None:
        self._call(lambda: self._writer.write(data))

    def finish(self) -> None:
        self._call(self._writer.close)

    def abort(self) -> None:
        with suppress(Exception):
            self._writer.__exit__(RuntimeError, RuntimeError("abandoned"), None)

    def _call(self, call: Callable[[], object]) -> None:
        try:
            call()
            return
        except (obstore().exceptions.BaseError, OSError) as error:
            failure = explain(error, self._path, "write")
        note_giving_up(failure)
        raise failure


class Download(io.RawIOBase):
    """Reads ranges. While reads follow one another, each request fetches twice as much as the last, up to a chunk."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0
        self._fetched, self._fetched_at = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += head(self._path)["size"]
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readall(self) -> bytes:
        whole = read(self._path, lambda client, key: obstore().get(client, key).bytes())
        rest, self._position = bytes(memoryview(whole)[self._position :]), len(whole)
        return rest

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")
        skip = self._position - self._fetched_at
        if into and not 0 <= skip < len(self._fetched):
            ahead = min(2 * len(self._fetched), CHUNK) if skip == len(self._fetched) else 0
            self._fetched, self._fetched_at, skip = self._fetch(max(len(into), ahead)), self._position, 0
        data = self._fetched[skip : skip + len(into)]
        into[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, length: int) -> memoryview:
        try:
            return memoryview(
                read(
                    self._path,
                    lambda client, key: obstore().get_range(client, key, start=self._position, length=length),
                )
            )
        except RequestError as error:
            if error.status != _RANGE_NOT_SATISFIABLE:
                raise
        return memoryview(b"")
