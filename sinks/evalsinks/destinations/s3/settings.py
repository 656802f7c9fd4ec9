"""Where an S3 sink writes, and how. Errors quote no value, since a mistyped one can be a credential."""

import os
import re
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from evalsinks.destinations.urls import split_url
from evalsinks.state import SettingsError

REGION = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
FROM_PROFILE = "profile:"
MAX_PREFIX_BYTES = 512  # A key has 1,024, and ours take the rest.

_RULES = {
    "endpoint": (
        rf"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?(/[\w.~/-]*)?|{FROM_PROFILE}.+",
        "must be http:// or https://, a host and at most a port and a path",
    ),
    "region": (REGION, "must be a region's name, such as eu-west-1"),
    "profile": (r".+", "must be a profile's name"),
    "ca_bundle": (r".+", "must be a file's path"),
    "addressing": (r"path|virtual", "must be path or virtual"),
    "sse": (r"AES256|aws:kms|aws:kms:dsse", "must be AES256, aws:kms or aws:kms:dsse"),
    "kms_key": (r"[\w:/.-]+", "must be a KMS key's id, alias or ARN"),
    "storage_class": (r"[A-Z0-9_]+", "must be in capitals, such as STANDARD_IA"),
    "conditional": (r"yes|no", "must be yes or no"),
    "compression": (r"gzip|none", "must be gzip or none"),
}
OPTIONS = tuple(_RULES)


@dataclass(frozen=True)
class S3Settings:
    bucket: str
    prefix: str
    endpoint: str
    """A URL, or `profile:NAME` for that AWS profile's `endpoint_url` and, if it has none, AWS itself."""
    region: str | None
    profile: str | None
    ca_bundle: str | None
    addressing: str | None
    sse: str | None
    kms_key: str | None
    storage_class: str | None
    conditional: str | None
    compression: str | None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,254}", self.bucket, re.ASCII):
            raise SettingsError("an S3 sink needs a bucket's name, as in s3://bucket/prefix; a server goes in endpoint")
        if self.prefix and not (is_key(self.prefix) and len(self.prefix.encode()) <= MAX_PREFIX_BYTES):
            rule = f"at most {MAX_PREFIX_BYTES} bytes of printable text, with no part that is empty, . or .."
            raise SettingsError(f"an S3 sink's prefix must be {rule}")
        if not self.endpoint.startswith(FROM_PROFILE):
            split_url(self.endpoint, ())
        for option, (pattern, rule) in _RULES.items():
            value = getattr(self, option)
            if value is not None and not (re.fullmatch(pattern, value, re.ASCII) and value.isprintable()):
                raise SettingsError(f"an S3 sink's {option} {rule}")
        if self.kms_key and self.sse == "AES256":
            raise SettingsError("an S3 sink's kms_key cannot go with sse=AES256; leave one out")

    def url(self, options: tuple[str, ...] = OPTIONS) -> str:
        query = urlencode([(name, value) for name in options if (value := getattr(self, name))], safe=":/")
        return f"s3://{self.bucket}/{quote(self.prefix)}".removesuffix("/") + (f"?{query}" if query else "")

    @property
    def root(self) -> str:
        """What every key starts with."""
        return f"{self.prefix}/" if self.prefix else ""

    @property
    def storage_parameters(self) -> dict[str, str]:
        """Those of every `put_object`."""
        sse = self.sse or (self.kms_key and "aws:kms")
        parameters = {"ServerSideEncryption": sse, "SSEKMSKeyId": self.kms_key, "StorageClass": self.storage_class}
        return {name: value for name, value in parameters.items() if value}


def ambient_endpoint(profile: str | None) -> str:
    """What the environment says now, so that another process's environment cannot redirect this sink's backlog."""
    env = os.environ
    ignored = env.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "").lower() == "true"
    if not ignored and (url := env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")):
        return url
    return FROM_PROFILE + (profile or env.get("AWS_DEFAULT_PROFILE") or env.get("AWS_PROFILE") or "default")


def is_key(key: str) -> bool:
    """Whether it stays under the prefix, also behind a proxy that tidies paths."""
    return not re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", key) and not {"", ".", ".."} & set(key.split("/"))
