"""What botocore finds in the environment and its files: a bucket's address, and credentials. Every call blocks."""

import os
from contextlib import closing, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from botocore.awsrequest import AWSResponse
from botocore.config import Config
from botocore.exceptions import ConfigParseError, ProfileNotFound
from botocore.session import Session
from botocore.utils import get_environ_proxies

from evalsinks.delivery.sink import SinkError
from evalsinks.destinations.s3 import quiet
from evalsinks.destinations.s3.hints import S3Hint
from evalsinks.destinations.s3.settings import FROM_PROFILE, S3Settings
from evalsinks.redaction.scrubbing import remember_secret


class Place(NamedTuple):
    url: str
    """The bucket's, with no slash at the end."""
    host: str
    region: str
    signing_name: str
    is_aws: bool
    ca_bundle: str | None
    proxies: dict[str, str]


class Keys(NamedTuple):
    """Credentials as they are now, and the botocore object that renews them."""

    frozen: Any
    source: Any

    @property
    def are_due(self) -> bool:
        return hasattr(self.source, "refresh_needed") and self.source.refresh_needed()

    def __repr__(self) -> str:
        return "<Keys>"


@quiet.our_call()
def find_place(settings: S3Settings, region: str | None) -> Place:
    quiet.filter_loggers()
    with suppress(Exception):
        session = Session(profile=settings.profile)
        endpoint = _endpoint(session, settings.endpoint)
        request = _draft_request(session, settings, endpoint, region)
        url, signing = request["url"].rstrip("/"), request["context"]["signing"]
        bundle = settings.ca_bundle or session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        host = urlsplit(url).netloc.lower().removesuffix(":443" if url.startswith("https:") else ":80")
        proxies = get_environ_proxies(url)
        return Place(url, host, signing["region"], signing["signing_name"], not endpoint, bundle, proxies)
    raise SinkError("misconfigured", S3Hint.BAD_CONFIG)


def _endpoint(session: Any, endpoint: str) -> str | None:
    if not endpoint.startswith(FROM_PROFILE):
        return endpoint
    if session.get_config_variable("ignore_configured_endpoint_urls"):
        return None
    name, config = endpoint.removeprefix(FROM_PROFILE), session.full_config
    profile = {"default": {}, **config["profiles"]}[name]
    services = config["services"][profile["services"]] if "services" in profile else {}
    return services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url") or None


def _draft_request(session: Any, settings: S3Settings, endpoint: str | None, region: str | None) -> Any:
    """Have a client address a request and stop before sending it. Its endpoint rules cost too much for every write."""
    config = Config(
        signature_version="s3v4",
        defaults_mode="legacy",  # `auto` would ask the metadata service.
        ignore_configured_endpoint_urls=True,
        s3={"addressing_style": settings.addressing} if settings.addressing else None,
    )
    no_keys = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused"}
    with closing(session.create_client("s3", region, endpoint_url=endpoint, config=config, **no_keys)) as client:
        client.meta.events.register(
            "before-call.s3.HeadBucket", lambda params, **_: (AWSResponse("", 200, {}, None), params)
        )
        return client.head_bucket(Bucket=settings.bucket)


@quiet.our_call()
def find_keys(profile: str | None, source: Any) -> Keys:
    """Renew the source's credentials or, without one, go through the standard chain as if for the first time."""
    quiet.filter_loggers()
    try:
        if source := source or Session(profile=profile).get_credentials():
            frozen = source.get_frozen_credentials()
            for secret in filter(None, [frozen.secret_key, frozen.token]):
                remember_secret(secret)
            return Keys(frozen, source)
        error = SinkError("credentials", S3Hint.NO_CREDENTIALS)
    except (ProfileNotFound, ConfigParseError):
        error = SinkError("misconfigured", S3Hint.BAD_CONFIG)
    except Exception:
        error = SinkError("credentials", S3Hint.CREDENTIALS_FAILED)
    raise error
