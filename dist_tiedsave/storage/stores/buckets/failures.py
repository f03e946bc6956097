"""What a failed request means, and what to do about it.

The client's own messages quote URLs and the server's answers, which can hold keys, tokens and signatures. So only the
status and the error's code are taken from them, and the original is never chained.
"""

from __future__ import annotations

import errno
import random
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from dist_tiedsave.core.errors import BucketError
from dist_tiedsave.storage.stores.buckets.clients import clients_for, forget_clients
from dist_tiedsave.storage.stores.buckets.library import obstore
from dist_tiedsave.storage.stores.retry_deadline import RETRY_DEADLINE
from dist_tiedsave.storage.stores.urls import address_of

T = TypeVar("T")

_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound", "InvalidBucketName")
_WRONG_REGION = ("AuthorizationHeaderMalformed", "PermanentRedirect", "IllegalLocationConstraintException")
_WRONG_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "AuthenticationFailed")
# S3 gives these the status 400 or 409, although the same request may well succeed the next time.
_TRANSIENT = (
    "RequestTimeout",
    "IncompleteBody",
    "OperationAborted",
    "Throttling",
    "ThrottlingException",
    "KMS.ThrottlingException",
)
_ASKED_FOR_CREDENTIALS = re.compile(
    r"/latest/api/token|computeMetadata|/oauth2/|credential|token request", re.IGNORECASE
)
_DROPPED = re.compile(
    r"HTTP error|error sending request|error decoding response body|response body error", re.IGNORECASE
)
_TIMED_OUT = re.compile(r"timed ?out", re.IGNORECASE)
_LONGER_THAN_ONE_TRY = 1.5
_LONGEST_PAUSE = 15.0


class RequestError(BucketError):
    """`status` is HTTP's, and `code` is the server's name for the error. Either may be absent."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @property
    def is_denial(self) -> bool:
        """Whether a right may be lacking. The answer to a HEAD has no code that could tell of another cause."""
        return self.status == 403 and not _refuses_credentials(self.status, self.code)


def request(path: Path, verb: str, call: Callable[[Any, str], T]) -> T:
    """Calls `call(client, key)` with obstore's client. It must be safe to repeat."""
    address = address_of(path)
    return with_retries(path, verb, lambda: call(clients_for(address).obstore, address.key))


def with_retries(path: Path, verb: str, call: Callable[[], T]) -> T:
    """obstore by itself repeats a request only after 5xx, 408 and 429, and after some dropped connections.

    | after                                             | the request is sent again                           |
    |---------------------------------------------------|-----------------------------------------------------|
    | throttling, a server's fault or a lost connection | until the time is up                                |
    | silence, which uses up all the time in one try    | once                                                |
    | a refusal of the credentials                      | once, with credentials that are looked up anew      |
    | a 400 with no text, which is all that a HEAD gets | the same, since it may be a timeout or an old token |
    """
    began, pause, has_renewed = time.monotonic(), 0.1, False
    while True:
        try:
            return call()
        except (obstore().exceptions.BaseError, OSError, ValueError) as error:
            failure, text = explain(error, path, verb), str(error)
        status, code = _status(text), _code(text)
        limit = RETRY_DEADLINE.seconds * (_LONGER_THAN_ONE_TRY if _TIMED_OUT.search(text) else 1)
        if not has_renewed and (_refuses_credentials(status, code) or (status, code) == (400, None)):
            forget_clients()
            has_renewed = True
        elif not _is_transient(text) or time.monotonic() - began + pause > limit:
            note_giving_up(failure)
            raise failure
        time.sleep(random.SystemRandom().uniform(pause / 2, pause))
        pause = min(2 * pause, _LONGEST_PAUSE)


def note_giving_up(failure: Exception) -> None:
    """If the server is gone, the requests that clean up are not to wait as long again."""
    if not isinstance(failure, RequestError):
        return
    if failure.status is None or _is_servers_fault(failure.status, failure.code):
        RETRY_DEADLINE.give_up()


def explain(error: Exception, path: Path, verb: str) -> Exception:
    """Translates the client's error into ours. `verb` is what was asked for: list, read, write, copy or delete."""
    text = str(error)
    status, code = _status(text), _code(text)
    if isinstance(error, obstore().exceptions.AlreadyExistsError):
        return FileExistsError(errno.EEXIST, "File exists", str(path))
    if isinstance(error, FileNotFoundError) and verb in ("read", "copy", "delete") and code not in _NO_BUCKET:
        return FileNotFoundError(errno.ENOENT, "No such file", str(path))
    answer = " ".join(str(part) for part in (status, code) if part)
    cause = _cause(text, address_of(path).scheme, verb, status, code) or (
        f"The request failed ({type(error).__name__}). Check the URL, the endpoint and the credentials."
    )
    return RequestError(f"Cannot {verb} {path}{f' ({answer})' if answer else ''}. {cause}", status, code)


def _cause(text: str, scheme: str, verb: str, status: int | None, code: str | None) -> str | None:
    credentials = _CREDENTIALS[scheme]
    if code in _NO_BUCKET or (status == 404 and verb == "list"):
        return "The bucket does not exist. Create it, or check its name and the endpoint."
    if code in _WRONG_REGION or status == 301 or "redirect without LOCATION" in text:
        region = _first(r"(?:<Region>|expecting (?:'|&#39;|&apos;))([a-z0-9-]{1,30})", text)
        return f"The bucket is in another region. Set AWS_REGION to {region or 'its region'}."
    if code == "RequestTimeTooSkewed":
        return "This machine's clock is wrong. Set it."
    if _refuses_credentials(status, code):
        return f"The credentials are wrong or have expired. Check {credentials}."
    if status == 403:
        return f"These credentials may not {verb} there. A save needs to list, read, write and delete under its prefix."
    if status and _is_servers_fault(status, code):
        return f"The server failed or throttled for {RETRY_DEADLINE.seconds:.3g} s. Try again, or raise timeout=."
    if code is None and (_ASKED_FOR_CREDENTIALS.search(text) or "Account must be specified" in text):
        return f"No credentials could be had. Set {credentials}, or renew your login."
    if _DROPPED.search(text):
        return (
            f"The server did not answer for {RETRY_DEADLINE.seconds:.3g} s. Check the endpoint and the network, "
            "or raise timeout=."
        )
    return None


def _status(text: str) -> int | None:
    found = _first(r"status code: (\d{3})", text)
    return int(found) if found else None


def _first(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[1] if found else None


def _code(text: str) -> str | None:
    return _first(r"<Code>([A-Za-z.]{1,60})</Code>", text)


def _refuses_credentials(status: int | None, code: str | None) -> bool:
    return code in _WRONG_KEYS or status == 401


def _is_servers_fault(status: int, code: str | None) -> bool:
    return status >= 500 or status in (408, 429) or code in _TRANSIENT


def _is_transient(text: str) -> bool:
    status, code = _status(text), _code(text)
    if status is None:
        return _DROPPED.search(text) is not None
    return _is_servers_fault(status, code) and code != "NotImplemented"
