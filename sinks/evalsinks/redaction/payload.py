"""The only thing that a sink accepts."""

import hashlib
import zlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NoReturn

from evalsinks.report import keys

Kind = Literal["report", "samples", "run", "events", "dashboard"]


class Payload:
    """Redacted bytes and their place. Only a `Redactor` makes one, and it cannot be changed."""

    __slots__ = ("body", "digest", "key", "kind", "redactions", "stamp", "streamed")

    kind: Kind
    key: str
    """Its path in a folder or bucket."""
    body: bytes
    digest: str
    """The body's SHA-256, in hexadecimal."""
    stamp: int
    """When it was first accepted, in nanoseconds. A store replaces only what has a lower stamp."""
    streamed: bool
    """Whether this is a live run's report, whose samples have already travelled in batches."""
    redactions: Mapping[str, int]
    """Matches masked in sealing it, by kind."""

    def __init__(self) -> None:
        raise TypeError("only Redactor.seal makes a Payload")

    def __init_subclass__(cls) -> None:
        raise TypeError("Payload cannot be subclassed")

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("a Payload cannot be changed")

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        return f"<Payload {self.kind} {self.key!r}, {len(self.body)} bytes>"

    def superseded_key(self, digest: str) -> str | None:
        """Where a store keeps the content with this digest when it loses this key, or None if it need not."""
        is_whole_report = self.kind == "report" and "/" not in self.key
        return keys.superseded(self.key.removesuffix(".json"), digest) if is_whole_report else None


def require_payload(payload: object) -> None:
    """For a sink's `write`, so that no look-alike gets past the gate."""
    if type(payload) is not Payload:
        raise TypeError("a sink accepts only a Payload, which Redactor.seal makes")


def digest_of(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


def gzipped(payload: Payload) -> Payload:
    """The same contents under `<key>.gz`. The header holds no time, so a retry writes the same bytes."""
    body = zlib.compress(payload.body, level=3, wbits=31)
    return _mint(payload.kind, f"{payload.key}.gz", body, payload.stamp)


def _mint(
    kind: Kind, key: str, body: bytes, stamp: int, *, streamed: bool = False, redactions: Mapping[str, int] = {}
) -> Payload:
    """For the redactor, and for the outbox to restore what the redactor made. A test keeps it to those."""
    payload, put = object.__new__(Payload), object.__setattr__
    put(payload, "kind", kind)
    put(payload, "key", key)
    put(payload, "body", body)
    put(payload, "digest", digest_of(body))
    put(payload, "stamp", stamp)
    put(payload, "streamed", streamed)
    put(payload, "redactions", MappingProxyType(dict(redactions)))
    return payload
