"""Whom a backlog is for: a sink's place, and the project behind it that its headers and key choose."""

import hashlib
import os
import re
from collections.abc import Sequence
from functools import cache

import msgspec

from evalsinks import logs
from evalsinks.state import SettingsError

REPLACED_VARIABLE = "EVALSINKS_REPLACED_KEYS"


class SinkAddress(msgspec.Struct, frozen=True):
    """A sink as it may be shown and stored. It has a `url` if another process can make the sink from that."""

    name: str
    url: str | None = None
    audience: str = ""
    """A digest and, for a sink whose key chooses the recipient, a dot and that key's fingerprint."""

    @property
    def account(self) -> str:
        return self.audience.partition(".")[2]

    @property
    def without_account(self) -> tuple[str, str]:
        return self.url or self.name, self.audience.partition(".")[0]


def audience_of(sink: object) -> str:
    audience, account = getattr(sink, "audience", None), getattr(sink, "account", None)
    digest = hashlib.sha256(str(audience).encode(errors="replace")).hexdigest()[:16] if audience else ""
    return f"{digest}.{_predecessors().get(account, account)}" if account else digest


def _predecessors() -> dict[str, str]:
    """Only a person knows whether a new key is the same project's. If so, it goes by the old one's fingerprint."""
    pairs = os.environ.get(REPLACED_VARIABLE, "").replace(",", " ").split()
    if not all(re.fullmatch(r"\w+:\w+", pair) for pair in pairs):
        raise SettingsError(f"{REPLACED_VARIABLE} takes keys' fingerprints as old:new,old:new; the warning gives them")
    return {new: old for old, _, new in (pair.partition(":") for pair in pairs)}


def replaced_keys(stored: Sequence[SinkAddress], present: Sequence[SinkAddress]) -> str | None:
    """The setting that gives the present sinks the stored ones' backlog, if they differ only in their keys."""
    if [each.without_account for each in stored] != [each.without_account for each in present]:
        return None
    true = {old: new for new, old in _predecessors().items()}
    pairs = {(old.account, true.get(new.account, new.account)) for old, new in zip(stored, present, strict=True)}
    listed = ",".join(f"{old}:{new}" for old, new in sorted(pairs) if old != new)
    return f"{REPLACED_VARIABLE}={listed}" if listed else None


@cache
def warn_of_other_keys(setting: str) -> None:
    logs.warn(
        "a backlog waits for these sinks under another key, so this process leaves it; if that is this project's "
        f"former key, set {setting} and run `evalsinks outbox drain`, or this program again"
    )
