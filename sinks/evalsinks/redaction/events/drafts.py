"""From whatever a worker gives to a draft: a private copy, projected and bounded, but not yet scrubbed."""

import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from enum import Enum
from itertools import islice
from typing import Any, get_args

from evalsinks.redaction.events import exceptions, messages, policy
from evalsinks.redaction.events.fields import LONG_NUMBER, MAX_VALUES, Copier, Names, as_name, as_plain
from evalsinks.redaction.events.model import Event, Frame, Level, Raised
from evalsinks.redaction.events.policy import MAX_MESSAGE

_MAX_SOURCE_NAME = 512

Draft = tuple[Event, list[str]]
"""An event, and every string in it."""

_BY_TENS: tuple[Level, ...] = get_args(Level)
_LEVELS: dict[str, Level] = {level: level for level in _BY_TENS}
_LEVELS |= {"warn": "warning", "err": "error", "exception": "error", "fatal": "critical", "success": "info"}
_LEVELS |= {name.upper(): level for name, level in _LEVELS.items()}


def level_of(value: object) -> Level | None:
    """From a name, or from one of `logging`'s numbers."""
    if type(value) is int:
        return _BY_TENS[value // 10] if 0 <= value < 60 else "trace" if value < 0 else "critical"
    return _LEVELS.get(value) if type(value) is str else None


class Drafter:
    """Takes no lock, so any thread and any signal handler can use it."""

    def __init__(self, allow_fields: Collection[str]) -> None:
        self._names = Names(allow_fields)
        self._trusts_messages = "event" in allow_fields

    def draft(self, given: object) -> Draft:
        """Never raises. The time, the trace context and the exception being handled are those of this call."""
        try:
            own = given.copy() if type(given) is dict and len(given) <= 2 * MAX_VALUES else _own_copy(given)
            if type(message := own.get("event")) is not str or message not in messages.written:
                own["event"] = self._written_part(message) if "event" in own else self._other_message(own)
            event, texts = self._from_mapping(own, sys.exception())
        except Exception:
            event, texts = Event(datetime.now(UTC), "info", policy.OBJECT, {}), []
        if (tracing := sys.modules.get("opentelemetry.trace")) is not None:  # Otherwise there can be no span.
            _add_trace_context(event, tracing)
        return event, texts

    def _written_part(self, message: Any) -> object:
        if type(message) is messages.Logged:
            text = _as_message(message.text)
            is_named = issubclass(type(message.text), Enum)
            return text if self._trusts_messages or is_named else messages.of_log(text, message.place, message.caller)
        if type(message) is not str or self._trusts_messages:
            return message
        return messages.from_source(message) or message  # Given as the message, it passes unless seen to be formatted.

    def _other_message(self, given: dict[Any, Any]) -> object:
        """Other libraries' name for it may also hold a chat message, so only what is seen to be written counts."""
        for name in messages.MESSAGE_NAMES:
            if type(given.get(name)) is str and (kept := messages.from_source(given[name])):
                del given[name]
                return kept
        return ""

    def from_json(self, given: dict[str, Any]) -> Draft:
        """A plain object from another process, whose context is not ours."""
        return self._from_mapping(given, None)

    def again(self, event: Event) -> Draft:
        """An event that says it has been sealed, which counts for nothing."""
        copier = Copier(self._names)
        event.time = event.time.astimezone(UTC)
        event.event = _message(event.event, copier.texts)
        event.fields = copier.mapping(event.fields)
        event.exception = event.exception and _bounded(event.exception, copier.texts)
        return event, copier.texts

    def _from_mapping(self, given: dict[Any, Any], handled: BaseException | None) -> Draft:
        message = given.pop("event", "")
        level = level_of(given["level"]) if "level" in given else None
        if level:
            del given["level"]
        moment = given.get("time")
        if type(moment) is datetime and (moment.tzinfo is UTC or (moment := _in_utc(moment))):
            del given["time"]
        else:
            moment = datetime.now(UTC)
        error = exceptions.from_exc_info(given.pop("exc_info")) if "exc_info" in given else None
        copier = Copier(self._names)
        fields, texts = copier.mapping(given), copier.texts
        if type(message) is not str:
            error = message if error is None and issubclass(type(message), BaseException) else error
            message = _as_message(message)
        if error is None:
            error = copier.exception
        if error is None and handled is None:
            return Event(moment, level or "info", _message(message, texts), fields), texts
        quotes = exceptions.quotes(error, handled)
        if len(message) <= MAX_MESSAGE:
            message = _without(quotes, message)
        if quoting := {text: _without(quotes, text) for quote in quotes for text in texts if quote in text}:
            fields = rewritten(fields, quoting, keys=False)
            texts += quoting.values()
        event = Event(moment, level or ("info" if error is None else "error"), _message(message, texts), fields)
        event.exception = None if error is None else _bounded(exceptions.describe(error), texts)
        return event, texts


def rewritten(value: Any, changes: Mapping[str, str], *, keys: bool = True) -> Any:
    """Copied fields with their strings changed. A long number that changes as a string becomes that string."""
    kind = type(value)
    if kind is dict:
        return {
            changes.get(key, key) if keys else key: (
                changes.get(item, item) if type(item) is str else rewritten(item, changes, keys=keys)
            )
            for key, item in value.items()
        }
    if kind is list:
        return [rewritten(item, changes, keys=keys) for item in value]
    if kind is int and abs(value) >= LONG_NUMBER:
        return changes.get(str(value), value)
    return changes.get(value, value) if kind is str else value


def _own_copy(given: object) -> dict[Any, Any]:
    if not isinstance(given, Mapping):
        return {"event": given}
    return dict(islice(given.items(), 2 * MAX_VALUES)) | {key: given[key] for key in ("event", "level") if key in given}


def _in_utc(moment: datetime) -> datetime | None:
    with suppress(Exception):  # Such as `datetime.min`, or a zone that fails.
        return moment.astimezone(UTC)
    return None


def _as_message(given: Any) -> str:
    kind = type(given)  # Not `isinstance`, which asks the object, and a proxy may raise.
    if issubclass(kind, Enum):
        return as_name(given)
    if issubclass(kind, str):
        return str.__str__(given)
    return policy.EXCEPTION if issubclass(kind, BaseException) else policy.OBJECT


def _without(quotes: list[str], text: str) -> str:
    if text in policy.MARKS:
        return text
    pieces = [text]
    for quote in quotes:
        if quote in text:  # Piece by piece, so that no quote is looked for in a mark.
            pieces = [part for piece in pieces for part in piece.split(quote)]
    return policy.EXCEPTION.join(pieces)


def _message(given: str, texts: list[str]) -> str:
    """Only its first line: what follows one is a traceback, a dump or a quotation far more often than a template."""
    if not (given.isascii() and given.isprintable()):
        first, _, rest = given.strip().partition("\n")
        given = as_plain(first.rstrip()[: MAX_MESSAGE + 1]) + (f" {policy.TEXT}" if rest else "")
    if len(given) > MAX_MESSAGE:
        return policy.TOO_LARGE  # A cut could leave half of a credential, which no rule would find.
    texts.append(given)
    return given


def _bounded(raised: Raised, texts: list[str], *, is_cause: bool = False) -> Raised:
    def name(text: str) -> str:
        texts.append(kept := policy.TOO_LARGE if len(text) > _MAX_SOURCE_NAME else as_plain(text))
        return kept

    frames = raised.frames[-exceptions.MAX_FRAMES :]
    return Raised(
        name(raised.type),
        [Frame(name(each.file), max(0, min(each.line, 10**8)), name(each.function)) for each in frames],
        [] if is_cause else [_bounded(each, texts, is_cause=True) for each in raised.causes[: exceptions.MAX_CAUSES]],
    )


def _add_trace_context(event: Event, tracing: Any) -> None:
    try:
        if not (current := sys.modules["opentelemetry.context"].get_current()):
            return
        context = tracing.get_current_span(current).get_span_context()
        if context.is_valid:
            ids = context.trace_id.to_bytes(16).hex(), context.span_id.to_bytes(8).hex(), context.trace_flags & 255
            event.trace_id, event.span_id, event.trace_flags = ids
    except Exception:
        pass  # The package is still being imported, or the span is not a real one.
