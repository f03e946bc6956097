"""The endpoint, the region and the credentials that the user's other AWS tools would use."""

from __future__ import annotations

import importlib.util
import os
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

from dist_tiedsave.core.errors import BucketError

# botocore renews temporary credentials a quarter of an hour before they end, so it must be asked more often than that.
_ASK_BOTOCORE_EVERY = timedelta(minutes=10)


class AwsSettings(NamedTuple):
    endpoint: str | None
    region: str | None
    # None where botocore is not installed.
    session: Any = None
    # botocore's credentials, or None if obstore is to find them in the environment or as the node's own identity.
    credentials: Any = None

    def for_obstore(self) -> dict[str, Any]:
        provider = self._current_keys if self.credentials else None
        options = {"endpoint": self.endpoint, "region": self.region, "credential_provider": provider}
        return {name: value for name, value in options.items() if value}

    def _current_keys(self) -> dict[str, Any]:
        keys = self.credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(timezone.utc) + _ASK_BOTOCORE_EVERY,
        }


def profile_files() -> list[str]:
    return [
        os.path.expanduser(os.path.expandvars(os.environ.get(variable, default)))
        for variable, default in (
            ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
            ("AWS_CONFIG_FILE", "~/.aws/config"),
        )
    ]


def read_settings(endpoint: str | None) -> AwsSettings:
    """The environment comes first. What it lacks is taken from the profile, where botocore is there to read that."""
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    has_keys = bool(os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_SKIP_SIGNATURE"))
    if importlib.util.find_spec("botocore") is not None:
        return _with_profile(endpoint, region, has_keys=has_keys)
    if not has_keys and (os.environ.get("AWS_PROFILE") or os.path.exists(os.path.expanduser("~/.aws/credentials"))):
        raise BucketError(
            "Your AWS credentials are in a profile, which only botocore can read. Run `pip install botocore`, or set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return AwsSettings(endpoint, region)


def _with_profile(endpoint: str | None, region: str | None, *, has_keys: bool) -> AwsSettings:
    from botocore.exceptions import BotoCoreError, NoCredentialsError, ProfileNotFound
    from botocore.session import Session

    session, credentials = Session(), None
    try:
        profile = session.get_scoped_config()
        if not has_keys and (credentials := session.get_credentials()) is None:
            raise NoCredentialsError
    except ProfileNotFound as error:
        raise BucketError(f"{error}. Check AWS_PROFILE.") from None
    except (BotoCoreError, ValueError) as error:
        # Only its class is named, since the text of such an error may quote the credentials file.
        raise BucketError(
            f"botocore found no AWS credentials that it can use ({type(error).__name__}). Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. `aws sts get-caller-identity` says more."
        ) from None
    return AwsSettings(endpoint or profile.get("endpoint_url"), region or profile.get("region"), session, credentials)
