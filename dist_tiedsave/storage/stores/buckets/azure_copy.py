"""A copy on Azure's servers. Azure may answer `202 pending` and copy later, which obstore takes for success."""

from __future__ import annotations

import time
import urllib.request
from datetime import timedelta
from email.message import Message
from http.client import HTTPException
from pathlib import Path

from dist_tiedsave.core.errors import BucketError
from dist_tiedsave.storage.stores.buckets.clients import clients_for
from dist_tiedsave.storage.stores.buckets.failures import request
from dist_tiedsave.storage.stores.buckets.library import obstore
from dist_tiedsave.storage.stores.buckets.reading import head
from dist_tiedsave.storage.stores.retry_deadline import RETRY_DEADLINE
from dist_tiedsave.storage.stores.urls import address_of

_LONGEST_PAUSE = 2.0
_PROBE_SECONDS = 10.0


def copy_and_wait(source: Path, target: Path, size: int) -> bool:
    """Whether the target is whole. If not, no copy is pending, and the caller has to copy the bytes by itself."""
    if _properties(source) is None:
        return False  # we could not tell when the copy ends
    try:
        request(source, "copy", lambda client, key: obstore().copy(client, key, address_of(target).key))
    except FileExistsError:  # 409: an earlier try, or a job that has died, left a copy pending
        _final_status(target)
        return False
    return _final_status(target) == "success" and head(target)["size"] == size


def _final_status(target: Path) -> str:
    """Waits for as long as the copy makes progress."""
    progress, moved, pause = None, time.monotonic(), 0.05
    while time.monotonic() - moved < RETRY_DEADLINE.seconds:
        if (properties := _properties(target)) is not None:
            status = properties.get("x-ms-copy-status", "unknown")
            if status != "pending":
                return status
            if properties["x-ms-copy-progress"] != progress:
                progress, moved = properties["x-ms-copy-progress"], time.monotonic()
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    raise BucketError(
        f"Azure's copy to {target} is still pending, and has made no progress for {RETRY_DEADLINE.seconds:.3g} s. "
        "Its source is kept. Try again, or raise timeout=."
    )


def _properties(path: Path) -> Message | None:
    """The headers of a blob, which obstore does not pass on, or None: a SAS token, for one, cannot sign a URL."""
    address = address_of(path)
    try:
        # A URL that is signed for GET allows HEAD too, and one that is signed for HEAD allows nothing.
        url = obstore().sign(clients_for(address).obstore, "GET", address.key, timedelta(hours=1))
        asked = urllib.request.Request(url, method="HEAD")
        with urllib.request.urlopen(asked, timeout=min(RETRY_DEADLINE.seconds, _PROBE_SECONDS)) as answer:
            headers: Message = answer.headers
            return headers
    except (obstore().exceptions.BaseError, OSError, HTTPException, NotImplementedError):
        return None
