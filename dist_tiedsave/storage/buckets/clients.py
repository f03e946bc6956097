"""obstore's clients, with the credentials and the endpoint that the user's other tools would use."""

from __future__ import annotations

import functools
import importlib.util
import os
from datetime import timedelta
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from dist_tiedsave.core.errors import BucketError
from dist_tiedsave.storage.patience import PATIENCE
from dist_tiedsave.storage.urls import Address

_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "AZURITE_")
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
# boto3 renews temporary credentials a quarter of an hour before they end, so it must be asked more often than that.
_ASK_BOTO3_EVERY = timedelta(minutes=10)


def client_for(address: Address) -> Any:
    if _first_user() != os.getpid():
        raise BucketError(
            "This process was forked from one that had used a bucket, and the bucket client would hang in it. "
            "Start it with multiprocessing's spawn or forkserver, or use the bucket only after the fork."
        )
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith(_VARIABLES))
    return _client(address.scheme, address.bucket, PATIENCE.seconds, settings)


@functools.cache
def _first_user() -> int:
    return os.getpid()


@functools.lru_cache(maxsize=16)
def _client(scheme: str, bucket: str, seconds: float, settings: tuple[tuple[str, str], ...]) -> Any:
    """obstore reads the environment itself. `settings` is given so that a change of it makes a new client."""
    endpoint = next((os.environ[name] for name in _ENDPOINTS[scheme] if os.environ.get(name)), None)
    options = _aws_options(endpoint) if scheme == "s3" else {}
    patience = timedelta(seconds=seconds)
    options["client_options"] = {"timeout": patience}
    if (options.get("endpoint") or endpoint or "").startswith("http://"):
        options["client_options"]["allow_http"] = True
    backoff = {"init_backoff": timedelta(milliseconds=100), "max_backoff": min(patience / 4, timedelta(seconds=15))}
    backoff["init_backoff"] = min(backoff.values())
    options["retry_config"] = {"retry_timeout": patience, "max_retries": 10_000, "backoff": {**backoff, "base": 2}}
    return {"s3": S3Store, "gs": GCSStore, "az": AzureStore}[scheme](bucket, **options)


def _aws_options(endpoint: str | None) -> dict[str, Any]:
    """The environment comes first. What it lacks is taken from the profile, where boto3 is there to read that."""
    options = {"endpoint": endpoint, "region": os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")}
    has_keys = bool(os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_SKIP_SIGNATURE"))
    if importlib.util.find_spec("boto3") is not None:
        options = _with_profile(options, has_keys=has_keys)
    elif not has_keys and (os.environ.get("AWS_PROFILE") or os.path.exists(os.path.expanduser("~/.aws/credentials"))):
        raise BucketError(
            "Your AWS credentials are in a profile, which only boto3 can read. Run `pip install boto3`, or set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return {name: value for name, value in options.items() if value}


def _with_profile(options: dict[str, Any], *, has_keys: bool) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError, ProfileNotFound
    from botocore.session import Session

    session, provider = Session(), None
    try:
        profile = session.get_scoped_config()
        if not has_keys:
            from obstore.auth.boto3 import Boto3CredentialProvider

            provider = Boto3CredentialProvider(session, ttl=_ASK_BOTO3_EVERY)
    except ProfileNotFound as error:
        raise BucketError(f"{error}. Check AWS_PROFILE.") from None
    except (BotoCoreError, ValueError) as error:
        # Only its class is named, since the text of such an error may quote the credentials file.
        raise BucketError(
            f"boto3 found no AWS credentials that it can use ({type(error).__name__}). Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. `aws sts get-caller-identity` says more."
        ) from None
    return {
        "endpoint": options["endpoint"] or profile.get("endpoint_url"),
        "region": options["region"] or profile.get("region"),
        "credential_provider": provider,
    }
