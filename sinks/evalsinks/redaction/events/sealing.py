"""Scrubbing drafts into lines, and making an object of lines."""

import codecs
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain
from typing import Any

import msgspec

from evalsinks import logs
from evalsinks.redaction.events import policy
from evalsinks.redaction.events.drafts import Draft, Drafter, rewritten
from evalsinks.redaction.events.fields import MAX_TEXT, REST
from evalsinks.redaction.events.model import VERSION, Event, encode_event
from evalsinks.redaction.payload import Payload, _mint
from evalsinks.redaction.redactor import Redactor
from evalsinks.redaction.scrubbing import RedactionError, Scrubbed
from evalsinks.report import keys, times
from evalsinks.report.errors import ReportError, UnknownVersionError

MAX_LINE_BYTES = 256 << 10
MAX_INPUT_BYTES = 64 << 20
_SEALED_TOGETHER = 4096

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def seal_drafts(redactor: Redactor, drafts: Sequence[Draft], redactions: Counter[str] | None = None) -> bytes:
    """The events' lines. If a rule fails, it raises `RedactionError` and leaves the drafts as they were."""
    found = redactor.scrubber.changes(set(chain.from_iterable([texts for _, texts in drafts])))
    if found:
        changed = found.keys()
        for event, texts in drafts:
            if not changed.isdisjoint(texts):
                _apply(found, event)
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
    problem = "must be one JSON object, in UTF-8"
    try:
        given = _decode_object(line)
        version = given.get("version")
        if not (isinstance(version, str) and version.startswith("event/")):
            event, texts = drafter.from_json(given)
            event.time = received or event.time
            return event, texts
        if version == VERSION:
            problem = f"is not valid {VERSION}: it needs a time with a zone, a level, an event and fields"
            return drafter.again(msgspec.convert(given, Event))
    except (ValueError, OverflowError, RecursionError):
        version = VERSION
    if version == VERSION:
        raise ReportError(problem, place)
    raise UnknownVersionError(f"has a version other than {VERSION}", place)


def _apply(found: dict[str, Scrubbed], event: Event) -> None:
    def change(text: str, limit: int = MAX_TEXT) -> str:
        scrubbed = found[text].text if text in found else text
        return scrubbed if len(scrubbed) <= limit else policy.TOO_LARGE

    event.event, event.fields = change(event.event, policy.MAX_MESSAGE), rewritten(event.fields, change)
    for raised in [event.exception, *event.exception.causes] if event.exception else ():
        raised.type = change(raised.type)
        for frame in raised.frames:
            frame.file, frame.function = change(frame.file), change(frame.function)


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
