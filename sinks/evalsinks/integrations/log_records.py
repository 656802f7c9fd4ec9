"""A `logging` record as an event: its unformatted template is the message, and its arguments are fields."""

import logging
import re
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice
from types import MappingProxyType
from typing import Any, Literal

from evalsinks.redaction.events import messages, policy
from evalsinks.redaction.events.arguments import judged
from evalsinks.runtime import logs

_ALWAYS = tuple(vars(logging.LogRecord("", 0, "", 0, "", None, None)))  # They come first; `extra` follows.
_STANDARD = {*_ALWAYS, "message", "asctime", "taskName", "color_message"}
_RESERVED = ("event", "level", "time")
_REPR = re.compile(r" ?(?:\(|(?<= )<|\n).*", re.DOTALL)
# Their arguments are tasks' arguments, results and exceptions, already turned into strings of any shape.
_TASK_QUEUES = frozenset({"celery", "kombu", "amqp", "billiard"})
_TASK_FACTS = frozenset({"name", "id", "runtime", "hostname"})


context: ContextVar[Mapping[str, object]] = ContextVar("context", default=MappingProxyType({}))
"""Fields for all that is logged in this thread or task."""


def is_left_out(logger_name: str | None) -> bool:
    """What a sink or a library logs while it delivers counts as ours, or delivering would never end."""
    is_our_thread = threading.current_thread().name.startswith("evalsinks")
    return is_our_thread or logs.delivering.get() or _source(logger_name) == "left out"


@lru_cache(1024)
def _source(logger_name: str | None) -> Literal["left out", "warnings", "asyncio", "task queue"] | None:
    name = logger_name or ""
    package = name.partition(".")[0]
    if package == logs.LOGGER_NAME or name == "celery.redirected":  # What a task prints has nothing that may leave.
        return "left out"
    if name == "py.warnings":  # A warning's text, with a line of source.
        return "warnings"
    if package in _TASK_QUEUES and not name.startswith("celery.task"):
        return "task queue"
    return "asyncio" if package == "asyncio" else None


def event_of(record: logging.LogRecord) -> dict[str, Any]:
    event: dict[str, Any] = {"logger": record.name}
    if shared := context.get():
        event |= shared
    for name, value in islice(vars(record).items(), len(_ALWAYS), None):
        if name not in _STANDARD and name[:1] != "_":
            event[name] = value
    message: Any = record.msg
    source = _source(record.name)
    if source == "task queue":
        event.pop("data", None)
        event |= _task_fields(record.args)
    elif record.args:
        event |= fields_of(message, record.args)
    if "event" in event or "level" in event or "time" in event:
        event = {f"given_{name}" if name in _RESERVED else name: value for name, value in event.items()}
    if type(message) is not str and isinstance(message, Mapping):
        event |= message
    elif source == "warnings":
        event["event"] = policy.TEXT
    elif record.args or not isinstance(message, str) or message in messages.written:
        event["event"] = message
    elif source == "asyncio":  # It joins lines of its own, and puts the `repr` of callbacks' arguments in them.
        event["event"] = messages.vouched(_REPR.sub(f" {policy.TEXT}", message, count=1))
    else:
        event["event"] = messages.Logged(message, f"{record.filename}:{record.lineno}")
    if record.exc_info:
        event["exc_info"] = record.exc_info
    event["level"], event["time"] = record.levelno, datetime.fromtimestamp(record.created, UTC)
    return event


def fields_of(template: object, arguments: Any) -> dict[str, object]:
    """`logging` unwraps a lone mapping, also when it is meant for a plain `%s`. structlog never does."""
    given = arguments if isinstance(arguments, tuple) else (arguments,)
    if len(given) == 1 and isinstance(template, str) and "%(" in template and isinstance(given[0], Mapping):
        return dict(given[0])
    return {"args": judged(template, given)}


def _task_fields(arguments: Any) -> dict[str, object]:
    if isinstance(arguments, Mapping):
        return {name: value if name in _TASK_FACTS else policy.CONTENT for name, value in arguments.items()}
    kept = [value if isinstance(value, int | float | BaseException) else policy.CONTENT for value in arguments or ()]
    return {"args": kept} if kept else {}
