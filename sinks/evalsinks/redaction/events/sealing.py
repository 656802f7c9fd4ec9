"""Scrubbing drafts into lines, and making an object of lines."""

import codecs
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain
from typing import Any

import msgspec

from evalsinks.redaction.events import policy
from evalsinks.redaction.events.drafts import Draft, Drafter, rewritten
from evalsinks.redaction.events.fields import MAX_TEXT, REST
from evalsinks.redaction.events.messages import MESSAGE_NAMES
from evalsinks.redaction.events.model import VERSION, Event, encode_event
from evalsinks.redaction.payload import Payload, _mint
from evalsinks.redaction.redactor import Redactor
from evalsinks.redaction.scrubbing import RedactionError
from evalsinks.report import keys, times
from evalsinks.report.errors import ReportError, UnknownVersionError
from evalsinks.runtime import logs

MAX_LINE_BYTES = 256 << 10
MAX_INPUT_BYTES = 64 << 20
_SEALED_TOGETHER = 4096
_NO_MESSAGE = "has no `event`, and its `message` or `msg` would be withheld as content; rename it, or allow that field"

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def seal_drafts(redactor: Redactor, drafts: Sequence[Draft], redactions: Counter[str] | None = None) -> bytes:
    """The events' lines. If a rule fails, it raises `RedactionError` and leaves the drafts as they were."""
    found = redactor.scrubber.changes(set(chain.from_iterable([texts for _, texts in drafts])))
    if found:
        changes = {old: new.text if len(new.text) <= MAX_TEXT else policy.TOO_LARGE for old, new in found.items()}
        changed = changes.keys()
        for event, texts in drafts:
            if not changed.isdisjoint(texts):
                _apply(changes, event)
                if redactions is not None:
                    redactions.update(kind for text in texts if text in found for kind in found[text].kinds)
    lines = [encode_event(event) for event, _ in drafts]
    if max(map(len, lines), default=0) > MAX_LINE_BYTES:
        lines = [_fitted(event) for event, _ in drafts]
    return b"\n".join([*lines, b""])


def seal_or_withhold(redactor: Redactor, drafts: Sequence[Draft]) -> bytes:
    """For events whose caller has moved on. One that a rule fails on leaves only its time, level and trace context."""
    try:
        return seal_drafts(redactor, drafts)
    except RedactionError:
        pass
    lines, failures = [], 0
    for event, texts in drafts:
        try:
            lines.append(seal_drafts(redactor, [(event, texts)]))
        except RedactionError:
            event.event, event.fields, event.exception = policy.FAILED, {}, None
            lines.append(encode_event(event) + b"\n")
            failures += 1
    if failures:
        logs.warn("a redaction rule failed, so the contents of some events are withheld", events=failures)
    return b"".join(lines)


def seal_lines(
    redactor: Redactor, data: bytes, received: datetime | None = None, redactions: Counter[str] | None = None
) -> bytes:
    """Seal JSON Lines from elsewhere: event/v1, or plain objects as `emit` takes. One bad line raises `ReportError`.

    A plain object gets the time `received`, by default now. Matches are counted by kind in `redactions`.
    """
    if len(data) > MAX_INPUT_BYTES:
        raise ReportError(f"is larger than {MAX_INPUT_BYTES >> 20} MiB; send fewer events at a time")
    batches = _read(Drafter(redactor.allow_fields), data, received)
    return b"".join([seal_drafts(redactor, drafts, redactions) for drafts in batches])


def seal_object(writer: str, sequence: int, lines: bytes, stamp: int) -> Payload:
    """`lines` come from this module, by way of the state folder. The stamp's day is the key's."""
    return _mint("events", keys.events(times.from_nanos(stamp)[:10], writer, sequence), lines, stamp)


def _read(drafter: Drafter, data: bytes, received: datetime | None) -> Iterator[list[Draft]]:
    drafts: list[Draft] = []
    for number, line in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if line.strip():
            drafts.append(_read_line(drafter, line, f"line {number}", received))
        if len(drafts) == _SEALED_TOGETHER:
            yield drafts
            drafts = []
    yield drafts


def _read_line(drafter: Drafter, line: bytes, place: str, received: datetime | None) -> Draft:
    problem = "must be one JSON object, in UTF-8, on a line of its own (curl needs --data-binary)"
    try:
        given = _decode_object(line)
        version = given.get("version")
        if not (isinstance(version, str) and version.startswith("event/")):
            event, texts = drafter.from_json(given)
            event.time = received or event.time
            if event.event or policy.CONTENT not in map(event.fields.get, MESSAGE_NAMES):
                return event, texts
            problem, version = _NO_MESSAGE, VERSION
        elif version == VERSION:
            problem = f"is not valid {VERSION}: it needs a time with a zone, a level, an event and fields"
            return drafter.again(msgspec.convert(given, Event))
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError):
        version = VERSION
    if version == VERSION:
        raise ReportError(problem, place)
    raise UnknownVersionError(f"has a version other than {VERSION}", place)


def _apply(changes: dict[str, str], event: Event) -> None:
    message, event.fields = rewritten(event.event, changes), rewritten(event.fields, changes)
    event.event = message if len(message) <= policy.MAX_MESSAGE else policy.TOO_LARGE
    for raised in [event.exception, *event.exception.causes] if event.exception else ():
        raised.type = rewritten(raised.type, changes)
        for frame in raised.frames:
            frame.file, frame.function = rewritten([frame.file, frame.function], changes)


def _fitted(event: Event) -> bytes:
    """Withhold the largest fields until the line is one that any collector takes."""
    sizes = {name: len(encode_event(value)) for name, value in event.fields.items()}
    excess = len(encode_event(event)) - MAX_LINE_BYTES
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess > 0:
            event.fields[name] = policy.TOO_LARGE
            excess -= sizes[name] - len(policy.TOO_LARGE) - 2
    if excess > 0:
        event.fields, event.exception = {REST: policy.TOO_LARGE}, None
    return encode_event(event)
