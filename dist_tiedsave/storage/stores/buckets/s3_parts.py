"""A multipart upload to S3, through botocore.

obstore's writer gives up the whole object when one part gets an answer that it does not repeat, such as S3's
`400 RequestTimeout` or `ExpiredToken`. By then the earlier parts' bytes are gone. Here a part can be sent again.
"""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import BucketError
from dist_tiedsave.storage.stores.buckets.clients import clients_for
from dist_tiedsave.storage.stores.buckets.failures import with_retries
from dist_tiedsave.storage.stores.urls import address_of

# obstore's variables for encryption, and botocore's names for them.
_ENCRYPTION = {"AWS_SERVER_SIDE_ENCRYPTION": "ServerSideEncryption", "AWS_SSE_KMS_KEY_ID": "SSEKMSKeyId"}
# The beginnings of obstore's other variables that change a request. botocore would ignore them.
_ONLY_OBSTORE_READS = (
    "AWS_ALLOW_INVALID_CERTIFICATES",
    "AWS_CHECKSUM_ALGORITHM",
    "AWS_DEFAULT_CONTENT_TYPE",
    "AWS_PROXY_",
    "AWS_REQUEST_PAYER",
    "AWS_S3_EXPRESS",
    "AWS_SKIP_SIGNATURE",
    "AWS_SSE_BUCKET_KEY_ENABLED",
    "AWS_SSE_CUSTOMER_KEY",
    "AWS_TOKEN",
    "AWS_VIRTUAL_HOSTED_STYLE_REQUEST",
)


class _UnsentError(BucketError):
    """botocore would not send a request."""


class S3Parts:
    """Has a thread for each part that is in flight."""

    def __init__(self, path: Path, part_size: int, in_flight: int) -> None:
        self._path, self._part_size = path, part_size
        self._free_slots = threading.Semaphore(in_flight)
        self._unsent = bytearray()
        self._senders: list[threading.Thread] = []
        self._tags: dict[int, str] = {}
        self._failure: BaseException | None = None
        self._id = ""

    def begin(self) -> bool:
        """Returns False if botocore is absent, or cannot do what obstore can, such as trust a certificate."""
        if not clients_for(address_of(self._path)).has_botocore:
            return False
        if any(name.startswith(_ONLY_OBSTORE_READS) for name in os.environ):
            return False
        encryption = {option: os.environ[name] for name, option in _ENCRYPTION.items() if os.environ.get(name)}
        with suppress(_UnsentError):
            self._id = self._request("create_multipart_upload", **encryption)["UploadId"]
        return bool(self._id)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            room = self._part_size - len(self._unsent)
            self._unsent += rest[:room]
            rest = rest[room:]
            if len(self._unsent) == self._part_size:
                self._start_part()

    def finish(self) -> None:
        if self._unsent:
            self._start_part()
        self._wait_for_parts()
        if self._failure:
            raise self._failure
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        self._request("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})

    def abort(self) -> None:
        self._failure = self._failure or BucketError(f"The upload of {self._path} was abandoned.")
        self._wait_for_parts()  # S3 may keep a part that arrives after the abort
        with suppress(BucketError):
            self._request("abort_multipart_upload", UploadId=self._id)

    def _start_part(self) -> None:
        if self._failure:
            raise self._failure
        self._free_slots.acquire()
        part, self._unsent = bytes(self._unsent), bytearray()
        sender = threading.Thread(target=self._send_part, args=(len(self._senders) + 1, part), name="dist_tiedsave")
        sender.start()
        self._senders.append(sender)

    def _send_part(self, number: int, part: bytes) -> None:
        def send() -> None:
            if self._failure is None:
                answer = self._send("upload_part", UploadId=self._id, PartNumber=number, Body=part)
                self._tags[number] = answer["ETag"]

        try:
            with_retries(self._path, "write", send)
        except BaseException as error:
            self._failure = self._failure or error
        finally:
            self._free_slots.release()

    def _wait_for_parts(self) -> None:
        for sender in self._senders:
            sender.join()

    def _request(self, operation: str, **arguments: Any) -> Any:
        return with_retries(self._path, "write", lambda: self._send(operation, **arguments))

    def _send(self, operation: str, **arguments: Any) -> Any:
        """Raises a failure in obstore's words, which are those that `failures` reads."""
        from botocore import exceptions, parsers

        address = address_of(self._path)
        try:
            send = getattr(clients_for(address).botocore(), operation)
            return send(Bucket=address.bucket, Key=address.key, **arguments)
        except exceptions.ClientError as error:
            status, code = error.response["ResponseMetadata"].get("HTTPStatusCode"), error.response["Error"].get("Code")
            text = f"status code: {status} <Code>{code}</Code>"
        except (exceptions.ReadTimeoutError, exceptions.ConnectTimeoutError):
            text = "HTTP error: timed out"
        except (exceptions.BotoCoreError, parsers.ResponseParserError, ValueError) as error:
            was_dropped = (exceptions.EndpointConnectionError, exceptions.HTTPClientError, parsers.ResponseParserError)
            if not self._id and not isinstance(error, was_dropped):
                raise _UnsentError(type(error).__name__) from None
            text = "HTTP error"
        raise OSError(text)
