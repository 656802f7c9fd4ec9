"""A `logging` record as an event: its unformatted template is the message, and its arguments are fields."""

import logging
import re
import sys
import threading
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice
from types import FrameType
from typing import Any, Literal

from evalsinks.logs import LOGGER_NAME
from evalsinks.redaction.events import policy
from evalsinks.redaction.events.drafts import MAX_MESSAGE
from evalsinks.redaction.scrubbing.names import is_secret_word, words_of

Origin = Literal["application", "evalsinks", "structlog", "queue"]

_ALWAYS = tuple(vars(logging.LogRecord("", 0, "", 0, "", None, None)))  # They come first; `extra` follows.
_STANDARD = {*_ALWAYS, "message", "asctime", "taskName", "color_message"}
# What it means to be called from a module: from these of its functions, or with none named from any.
_TELLING_MODULES: dict[object, tuple[Origin, tuple[str, ...]]] = {
    "evalsinks.delivery.outlet": ("evalsinks", ()),
    "evalsinks.api.blocking": ("evalsinks", ("_started",)),
    "structlog._base": ("structlog", ()),
    "structlog.stdlib": ("structlog", ()),
    "logging.handlers": ("queue", ("handle", "_monitor")),
}
_PLACEHOLDER = re.compile(r"%[-#0 +*.\d]*[a-zA-Z%]")
# Their messages are what a program printed, or a warning's text with a line of source.
_NEVER_TEMPLATES = frozenset({"py.warnings", "celery.redirected"})
# Their arguments are tasks' arguments, results and exceptions, already turned into strings of any shape.
_TASK_QUEUES = frozenset({"celery", "kombu", "amqp", "billiard"})
_TASK_FACTS = frozenset({"name", "id", "runtime", "hostname"})


def origin(logger_name: str) -> Origin:
    """Who is logging now. What a sink or a library logs while it delivers counts as ours, or it would never end."""
    if logger_name.partition(".")[0] == LOGGER_NAME or threading.current_thread().name.startswith("evalsinks"):
        return "evalsinks"
    found: Origin = "application"
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = frame.f_globals.get("__name__")
        if module in _TELLING_MODULES:
            meaning, functions = _TELLING_MODULES[module]
            if not functions or frame.f_code.co_name in functions:
                if meaning == "evalsinks":
                    return meaning
                found = meaning
        frame = frame.f_back
    return found


def event_of(record: logging.LogRecord, *, is_formatted: bool = False) -> dict[str, Any]:
    """If it `is_formatted`, its message already has its fields in it, and so cannot leave."""
    event: dict[str, Any] = {"logger": record.name}
    for name, value in islice(vars(record).items(), len(_ALWAYS), None):
        if name not in _STANDARD and name[:1] != "_":
            event[name] = value
    message: object = record.msg
    arguments: Any = record.args
    if is_task_queue := record.name.partition(".")[0] in _TASK_QUEUES and not record.name.startswith("celery.task"):
        event.pop("data", None)
    if arguments and isinstance(arguments, Mapping):
        event |= _task_facts(arguments) if is_task_queue else _named(message, arguments)
    elif arguments:
        event["args"] = _numbers(arguments) if is_task_queue else positional(message, arguments)
    if type(message) is not str and isinstance(message, Mapping):
        event |= message
    else:
        event["event"] = policy.TEXT if is_formatted or record.name in _NEVER_TEMPLATES else message
    if record.exc_info:
        event["exc_info"] = record.exc_info
    event["level"], event["time"] = record.levelno, datetime.fromtimestamp(record.created, UTC)
    return event


def positional(template: object, arguments: tuple[object, ...]) -> list[object]:
    """These have no names to judge them by, so the words before each stand in: `"password is %s"`."""
    marks = _marks_in(template) if type(template) is str and len(template) <= MAX_MESSAGE else ()
    return [(marks[index] if index < len(marks) else None) or value for index, value in enumerate(arguments)]


@lru_cache(4096)
def _marks_in(template: str) -> tuple[str | None, ...]:
    marks: list[str | None] = []
    is_secret = False  # It lasts, as in "password for %s is %s".
    for before, placeholder in zip(_PLACEHOLDER.split(template), _PLACEHOLDER.findall(template), strict=False):
        words = words_of(before)
        is_secret = is_secret or any(map(is_secret_word, ["", *words], words))
        while words and words[-1] in ("is", "was", "are", "were", "of"):
            words.pop()
        if placeholder == "%%":
            continue
        mark = policy.CREDENTIAL if is_secret else policy.CONTENT if policy.is_content_name(words[-2:]) else None
        marks.append(None if placeholder[-1] in "fge" else mark)
    return tuple(marks)


def _named(template: object, arguments: Mapping[str, object]) -> Mapping[str, object]:
    """`logging` unwraps a lone mapping, also when it is meant for a plain `%s`."""
    if isinstance(template, str) and "%(" in template:
        return arguments
    return {"args": positional(template, (arguments,))}


def _task_facts(arguments: Mapping[str, object]) -> dict[str, object]:
    return {name: value if name in _TASK_FACTS else policy.CONTENT for name, value in arguments.items()}


def _numbers(arguments: tuple[object, ...]) -> list[object]:
    return [value if isinstance(value, int | float | BaseException) else policy.CONTENT for value in arguments]
