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
from evalsinks.redaction.scrubbing.names import is_secret_name, is_secret_word, words_of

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
_RESERVED = ("event", "level", "time")
_REPR = re.compile(r" ?(?:\(|(?<= )<|\n).*", re.DOTALL)
_PLACEHOLDER = re.compile(r"%[-#0 +*.\d]*[a-zA-Z%]")
# Their messages are what a program printed, or a warning's text with a line of source.
_NEVER_TEMPLATES = frozenset({"py.warnings", "celery.redirected"})
# Their arguments are tasks' arguments, results and exceptions, already turned into strings of any shape.
_TASK_QUEUES = frozenset({"celery", "kombu", "amqp", "billiard"})
_TASK_FACTS = frozenset({"name", "id", "runtime", "hostname"})


def origin(logger_name: str) -> Origin:
    """Who is logging now. What a sink or a library logs while it delivers counts as ours, or it would never end."""
    if _source(logger_name) == "ours" or threading.current_thread().name.startswith("evalsinks"):
        return "evalsinks"
    found: Origin = "application"
    frame: FrameType | None = sys._getframe(2)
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


@lru_cache(1024)
def _source(logger_name: str) -> Literal["ours", "printed", "asyncio", "task queue"] | None:
    package = logger_name.partition(".")[0]
    if package == LOGGER_NAME:
        return "ours"
    if logger_name in _NEVER_TEMPLATES:
        return "printed"
    if package in _TASK_QUEUES and not logger_name.startswith("celery.task"):
        return "task queue"
    return "asyncio" if package == "asyncio" else None


def event_of(record: logging.LogRecord, *, is_formatted: bool = False) -> dict[str, Any]:
    """If it `is_formatted`, its message already has its fields in it, and so cannot leave."""
    event: dict[str, Any] = {"logger": record.name}
    for name, value in islice(vars(record).items(), len(_ALWAYS), None):
        if name not in _STANDARD and name[:1] != "_":
            event[name] = value
    message: Any = record.msg
    arguments: Any = record.args
    source = _source(record.name or "")
    if source == "task queue":
        event.pop("data", None)
    if arguments and isinstance(arguments, Mapping):
        event |= _task_facts(arguments) if source == "task queue" else _named(message, arguments)
    elif arguments:
        event["args"] = _numbers(arguments) if source == "task queue" else _positional(message, arguments)
    if "event" in event or "level" in event or "time" in event:
        event = {f"given_{name}" if name in _RESERVED else name: value for name, value in event.items()}
    if type(message) is not str and isinstance(message, Mapping):
        event |= message
    elif is_formatted or source == "printed":
        event["event"] = policy.TEXT
    elif source == "asyncio" and not arguments:  # It puts the `repr` of callbacks' arguments in its messages.
        event["event"] = _REPR.sub(f" {policy.TEXT}", message, count=1)
    else:
        event["event"] = message
    if record.exc_info:
        event["exc_info"] = record.exc_info
    event["level"], event["time"] = record.levelno, datetime.fromtimestamp(record.created, UTC)
    return event


def fields_of(template: object, arguments: tuple[Any, ...]) -> dict[str, object]:
    """The fields for arguments that no `LogRecord` has unwrapped."""
    if len(arguments) == 1 and isinstance(arguments[0], Mapping):
        return dict(_named(template, arguments[0]))
    return {"args": _positional(template, arguments)}


def fits(template: str, message: str) -> bool:
    """Whether formatting the template could have made the message."""
    first, *rest = _PLACEHOLDER.split(re.sub(r"%\(\w+\)", "%", template))
    return bool(rest) and message.startswith(first) and all(piece in message for piece in rest)


def _positional(template: object, arguments: tuple[object, ...]) -> list[object]:
    """These have no names to judge them by, so the words before each stand in: `"password is %s"`."""
    rulings = _rulings_in(template) if type(template) is str and len(template) <= MAX_MESSAGE else ()
    return [*map(_judged, rulings, arguments), *arguments[len(rulings) :]]


def _judged(ruling: str | None, value: object) -> object:
    """A ruling is a mark, a doubtful name or nothing."""
    if ruling in policy.MARKS:
        return ruling
    return policy.CREDENTIAL if ruling and type(value) is str and policy.is_credential(ruling, value) else value


@lru_cache(4096)
def _rulings_in(template: str) -> tuple[str | None, ...]:
    rulings: list[str | None] = []
    is_secret, end = False, 0  # It lasts, as in "password for %s is %s".
    for placeholder in _PLACEHOLDER.finditer(template):
        before, end, conversion = template[end : placeholder.start()], placeholder.end(), placeholder[0][-1]
        words = words_of(before)
        is_secret = is_secret or any(map(is_secret_word, ["", *words], words))
        while words and words[-1] in ("is", "was", "are", "were", "of"):
            words.pop()
        if conversion == "%":
            continue
        rulings += [None] * placeholder[0].count("*")  # A width is an argument too.
        is_in_url = before.endswith(":") and template[end : end + 1] == "@"  # As in "%s://%s:%s@%s".
        is_a_count = conversion in "di" and not is_secret_name("_".join(words[-2:]))
        if conversion in "fge":
            rulings.append(None)
        elif is_in_url or (is_secret and not is_a_count):
            rulings.append(policy.CREDENTIAL)
        elif policy.is_content_name(words[-2:]):
            rulings.append(policy.CONTENT)
        else:
            rulings.append(words[-1] if words and policy.is_doubtful(words[-1]) else None)
    return tuple(rulings)


def _named(template: object, arguments: Mapping[str, object]) -> Mapping[str, object]:
    """`logging` unwraps a lone mapping, also when it is meant for a plain `%s`."""
    if isinstance(template, str) and "%(" in template:
        return arguments
    return {"args": _positional(template, (arguments,))}


def _task_facts(arguments: Mapping[str, object]) -> dict[str, object]:
    return {name: value if name in _TASK_FACTS else policy.CONTENT for name, value in arguments.items()}


def _numbers(arguments: tuple[object, ...]) -> list[object]:
    return [value if isinstance(value, int | float | BaseException) else policy.CONTENT for value in arguments]
