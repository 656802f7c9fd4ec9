"""Secrets that this process is known to hold."""

import os

from evalsinks.redaction.scrubbing.names import is_secret_name

_remembered: dict[str, None] = {}


def remember_secret(value: str) -> None:
    """Have every scrubber in this process mask the value."""
    if len(value) >= 8:
        _remembered[value] = None


def known_values() -> list[str]:
    return [*_remembered, *(value for name, value in os.environ.items() if len(value) >= 12 and is_secret_name(name))]
