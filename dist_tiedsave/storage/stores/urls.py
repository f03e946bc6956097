"""Paths in buckets. They are pathlib paths whose first two parts are the scheme and the bucket."""

from __future__ import annotations

import importlib.util
import posixpath
import re
from pathlib import Path, PosixPath
from typing import NamedTuple

from dist_tiedsave.core.errors import UsageError

# Each spelling of a scheme, with the one that we use.
_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "az"}
_FIRST_PARTS = frozenset(f"{scheme}:" for scheme in _SCHEMES.values())
# pathlib turns "s3://bucket" into "s3:/bucket", and fsspec chains protocols with "::". One letter is a drive.
_URL = re.compile(r"(?:\./)?(?P<scheme>(?:[a-zA-Z][\w+.-]*::)*[a-zA-Z][a-zA-Z0-9+.-]+):/+(?P<rest>.*)", re.DOTALL)


class Address(NamedTuple):
    scheme: str
    bucket: str
    # Empty for the bucket itself.
    key: str


class BucketPath(PosixPath):
    """Prints as a URL. It refuses to be opened as a file, which would make a local folder called `s3:`."""

    def __str__(self) -> str:
        text = super().__str__()
        return text.replace(":/", "://", 1) if in_bucket(self) else text

    def __fspath__(self) -> str:
        if in_bucket(self):
            raise needs_file_system(self)
        return str(self)


def in_bucket(path: Path) -> bool:
    return len(path.parts) > 1 and path.parts[0] in _FIRST_PARTS


def address_of(path: Path) -> Address:
    scheme, bucket, *key = path.parts
    return Address(scheme.removesuffix(":"), bucket, "/".join(key))


def needs_file_system(path: Path) -> UsageError:
    return UsageError(
        f"{path} is in a bucket, and this call can only use a file system. Give it a local or mounted folder."
    )


def parse_url(text: str) -> BucketPath | None:
    """Returns None if `text` is no URL. A refusal does not repeat a URL that may have a secret in it."""
    found = _URL.fullmatch(text)
    if found is None:
        return None
    scheme, (bucket, _, key) = found["scheme"], found["rest"].partition("/")
    if scheme.lower() not in _SCHEMES:
        raise UsageError(
            f"The path is a URL that begins with {scheme}://, and only s3://, gs:// and az:// are supported. Give one "
            "of those, or a local or mounted folder. For a local folder of that name, give its absolute path."
        )
    if not re.fullmatch(r"\w[\w.-]*", bucket) or "?" in key:
        raise UsageError(
            f"The path is a URL, but not of the form {scheme}://bucket/folder. Credentials and other settings "
            "belong in the environment, and not in the URL."
        )
    if importlib.util.find_spec("obstore") is None:
        raise UsageError(
            f'{text} is a URL, and buckets need obstore, on Python 3.11 or later: pip install "dist-tiedsave[cloud]"'
        )
    return BucketPath(f"{_SCHEMES[scheme.lower()]}:", bucket, posixpath.normpath(f"/{key}").lstrip("/"))
