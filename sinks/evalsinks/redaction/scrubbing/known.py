"""Literal values to mask: the user's, the sinks' own credentials, and those of secret-looking environment variables."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote_plus, unquote

from evalsinks.redaction.scrubbing.automata import Gate
from evalsinks.redaction.scrubbing.blocks import KNOWN_RANK, Span, encode
from evalsinks.redaction.scrubbing.names import is_secret_name
from evalsinks.redaction.scrubbing.randomness import looks_random

_MOST_REMEMBERED = 1024
_FEW = 12  # Up to this many values, a substring search for each is faster than one pass of RE2.
_HARMLESS = re.compile(r".{0,7}|[-+]?\d+(?:\.\d+)?|[A-Za-z][a-z]{,10}|[A-Z]{,11}")
_PATH = re.compile(r"(?:~|\.{,2})/[\w .@/-]*|[\w./-]+\.(?:json|pem|key|p12|txt|toml|ya?ml)")
_HEADER = re.compile(r"(?:^|,) *([\w-]+)=([^,]+)")
_URL_PASSWORD = re.compile(r"[\w+.-]+://[^:/@]*:([^/]+)@")


class Literals:
    """Finds given values wherever they stand."""

    def __init__(self, values: Iterable[str]) -> None:
        spellings = {spelling for value in values for spelling in (encode(value), quote_plus(encode(value)).encode())}
        self._values = list(spellings - {b""})
        starts = ["".join(map(r"\x{:02x}".format, value[:24])) for value in self._values]
        self._gate = Gate(starts) if len(starts) > _FEW else None

    def find(self, block: bytes) -> list[Span]:
        spans = []
        for value in [self._values[index] for index in self._gate.fired(block)] if self._gate else self._values:
            start = block.find(value)
            while start != -1:
                spans.append((start, start + len(value), KNOWN_RANK, "secret"))
                start = block.find(value, start + len(value))
        return spans


class _Snapshot(NamedTuple):
    environment: Mapping[Any, Any]
    revision: object
    literals: Literals


# No locks, so that a fork cannot inherit a held one: each step below is atomic, and a stale snapshot is rebuilt.
_remembered: dict[str, int] = {}
_revision = object()
_snapshot = _Snapshot({}, None, Literals(()))


def remember_secret(value: str) -> None:
    """Have every scrubber in this process mask the value. The latest 1,024 are kept.

    A value too short to tell from ordinary text is ignored: under six characters, or eight if all letters or digits.
    """
    global _revision  # noqa: PLW0603
    value = value.strip()
    if len(value) < (8 if value.isalpha() or value.isdigit() else 6):
        return
    is_new = value not in _remembered
    _remembered[value] = time.monotonic_ns()
    if len(_remembered) > _MOST_REMEMBERED:
        times = _remembered.copy()
        _remembered.pop(min(times, key=times.__getitem__), None)
    if is_new:
        _revision = object()


def find_process_secrets(block: bytes) -> list[Span]:
    """Find the secrets that this process holds now, or has held."""
    global _snapshot  # noqa: PLW0603
    # Comparing the dict behind os.environ takes a microsecond; going through the mapping takes a hundred.
    environment = getattr(os.environ, "_data", os.environ)
    snapshot = _snapshot
    if snapshot.revision is not _revision or snapshot.environment != environment:
        environment = dict(environment)
        current = list(_secrets_in(environment))
        for value in current:
            remember_secret(value)  # It stays masked after the variable is changed or removed.
        revision = _revision
        snapshot = _snapshot = _Snapshot(environment, revision, Literals([*_remembered, *current]))
    return snapshot.literals.find(block)


def _secrets_in(environment: Mapping[Any, Any]) -> Iterator[str]:
    for raw_name, raw_value in environment.items():
        value = os.fsdecode(raw_value).strip().strip("\"'")
        name = os.fsdecode(raw_name)
        values = [value] if is_secret_name(name) else []
        if name.endswith("_HEADERS"):  # As in OTEL_EXPORTER_OTLP_HEADERS=name=value,name=value
            headers = [(header, unquote(text).rpartition(" ")[2]) for header, text in _HEADER.findall(value)]
            values += [text for header, text in headers if is_secret_name(header) or looks_random(text)]
        if url := _URL_PASSWORD.match(value):
            values += [url[1], unquote(url[1])]
        yield from filter(_is_distinctive, values)


def _is_distinctive(value: str) -> bool:
    # One base64 key in 64 starts with a slash.
    is_path = _PATH.fullmatch(value) and not (looks_random(value) and value.replace("/", "").isalnum())
    return not (is_path or _HARMLESS.fullmatch(value))
