"""The clients for a bucket. They are kept until the environment, or a file of credentials, changes."""

from __future__ import annotations

import functools
import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from dist_tiedsave.core.errors import BucketError
from dist_tiedsave.storage.stores.buckets import aws
from dist_tiedsave.storage.stores.buckets.library import obstore
from dist_tiedsave.storage.stores.retry_deadline import RETRY_DEADLINE
from dist_tiedsave.storage.stores.urls import Address

_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "AZURITE_")
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_CLASSES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
# The variables that name a file of Google's credentials.
_GOOGLE_FILES = ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH")
# A file of credentials that cannot be used, and is younger than this, may be in the middle of its renewal.
_REWRITE_SECONDS = 3.0


class _Environment(NamedTuple):
    """All that a client is made from. obstore and botocore read it by themselves, but only once."""

    process: int
    variables: tuple[tuple[str, str], ...]
    # The time of the last change, the inode and the size of each file of credentials.
    files: tuple[tuple[float, int, int], ...]


class Clients:
    def __init__(self, scheme: str, bucket: str, seconds: float) -> None:
        endpoint = next((os.environ[name] for name in _ENDPOINTS[scheme] if os.environ.get(name)), None)
        self._aws = aws.read_settings(endpoint) if scheme == "s3" else None
        self._seconds, self._lock, self._botocore = seconds, threading.Lock(), None
        options = self._aws.for_obstore() if self._aws else {}
        timeout = timedelta(seconds=seconds)
        options["client_options"] = {"timeout": timeout}
        if (options.get("endpoint") or endpoint or "").startswith("http://"):
            options["client_options"]["allow_http"] = True
        longest = min(timeout / 4, timedelta(seconds=15))
        backoff = {"init_backoff": min(timedelta(milliseconds=100), longest), "max_backoff": longest, "base": 2}
        options["retry_config"] = {"retry_timeout": timeout, "max_retries": 10_000, "backoff": backoff}
        self.obstore = getattr(obstore()._store, _CLASSES[scheme])(bucket, **options)

    @property
    def has_botocore(self) -> bool:
        return self._aws is not None and self._aws.session is not None

    def botocore(self) -> Any:
        """An S3 client that sends each request once, to the address that obstore's would."""
        from botocore.config import Config

        assert self._aws
        with self._lock:
            if self._botocore is None:
                config = Config(
                    connect_timeout=self._seconds,
                    read_timeout=self._seconds,
                    retries={"total_max_attempts": 1},
                    s3={"addressing_style": "path"},
                    signature_version="s3v4",
                )
                # From 1.36 it adds checksums of a kind that many S3-compatible servers refuse.
                if "request_checksum_calculation" in Config.OPTION_DEFAULTS:
                    config = config.merge(Config(request_checksum_calculation="when_required"))
                self._botocore = self._aws.session.create_client(
                    "s3", self._aws.region or "us-east-1", endpoint_url=self._aws.endpoint, config=config
                )
        return self._botocore


def clients_for(address: Address) -> Clients:
    deadline = time.monotonic() + _REWRITE_SECONDS
    while True:
        variables = tuple((name, os.environ[name]) for name in os.environ if name.startswith(_VARIABLES))
        files = _credential_files(address.scheme)
        try:
            return _clients(
                address.scheme, address.bucket, RETRY_DEADLINE.seconds, _Environment(os.getpid(), variables, files)
            )
        except (BucketError, obstore().exceptions.BaseError):
            is_young = any(time.time() - changed < _REWRITE_SECONDS for changed, _, _ in files)
            if not is_young or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def forget_clients() -> None:
    """The next clients look for credentials again, even if no file tells of new ones, as with `credential_process`."""
    _clients.cache_clear()


@functools.lru_cache(maxsize=16)
def _clients(scheme: str, bucket: str, seconds: float, environment: _Environment) -> Clients:
    return Clients(scheme, bucket, seconds)


def _credential_files(scheme: str) -> tuple[tuple[float, int, int], ...]:
    paths = {"s3": aws.profile_files(), "gs": [os.environ.get(name, "") for name in _GOOGLE_FILES], "az": []}[scheme]
    versions = []
    for path in paths:
        with suppress(OSError):
            found = os.stat(path)
            versions.append((found.st_mtime, found.st_ino, found.st_size))
    return tuple(versions)
