"""`structlog.configure(processors=[..., EventProcessor(router), renderer])`"""

import sys
from collections.abc import MutableMapping
from contextlib import suppress
from types import FrameType
from typing import Any
from weakref import WeakSet

from evalsinks.api.blocking import BlockingRouter
from evalsinks.api.router import Router
from evalsinks.integrations import log_records
from evalsinks.redaction.events import policy
from evalsinks.redaction.events.drafts import level_of

_processors: WeakSet["EventProcessor"] = WeakSet()


class EventProcessor:
    """Emits each entry as an event, and passes it on unchanged.

    Put it after the processors that add fields, and before those that format arguments or exceptions.
    """

    def __init__(self, router: Router | BlockingRouter) -> None:
        self.router = router
        _processors.add(self)

    def __call__(self, logger: object, method: str, entry: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
        with suppress(Exception):
            origin = log_records.origin(getattr(entry.get("_record"), "name", ""))
            if origin != "evalsinks":
                self.router.emit(_event_of(method, entry, origin))
        return entry


def has_processor(router: object) -> bool:
    """Whether structlog's entries reach this router already, so that a `logging` handler must not repeat them."""
    return any(processor.router is router for processor in _processors)


def _event_of(method: str, entry: MutableMapping[str, Any], origin: log_records.Origin) -> dict[str, Any]:
    event = dict(entry)
    record, is_structlogs = event.pop("_record", None), event.pop("_from_structlog", True)
    if record is not None and not is_structlogs:  # `ProcessorFormatter` has put the arguments in the message.
        event.pop("positional_args", None)
        event.pop("data", None)
        return event | log_records.event_of(record, is_formatted=origin == "queue")
    if call := _formatting_call():
        event["event"], event["positional_args"] = call["event"], call["args"]
    elif template := _awaited_template(event.get("event")):
        event["event"], event["args"] = template, policy.TEXT
    if "positional_args" in event:
        event = log_records.fields_of(event.get("event"), event.pop("positional_args")) | event
    if level_of(event.get("level")) is None:
        if "level" in event:
            event["given_level"] = event["level"]
        event["level"] = level_of(method) or "info"
    if method == "exception":
        event.setdefault("exc_info", True)
    return event


def _formatting_call() -> dict[str, Any] | None:
    """structlog's default logger formats `info("got %s", text)` before any processor runs. Its frame has both parts."""
    frame: FrameType | None = sys._getframe(3)
    while frame and frame.f_code.co_name != "_proxy_to_logger":
        frame = frame.f_back
    frame = frame and frame.f_back
    if frame and frame.f_globals.get("__name__") == "structlog._native" and (call := frame.f_locals).get("args"):
        return dict(call)
    return None


def _awaited_template(message: object) -> str | None:
    """Its async methods log from another thread, and pass on only the caller's frame, whose code holds the template."""
    variable = getattr(sys.modules.get("structlog.contextvars"), "_ASYNC_CALLING_STACK", None)
    caller = variable and variable.get(None)
    if not caller or type(message) is not str or message in caller.f_code.co_consts:
        return None
    templates = [each for each in caller.f_code.co_consts if type(each) is str and log_records.fits(each, message)]
    return max(templates, key=len, default=None)
