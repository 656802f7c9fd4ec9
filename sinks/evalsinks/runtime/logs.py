"""Our own log: structlog, bound to the standard `evalsinks` logger, which the application configures.

Give it fixed words, numbers, sink names and scrubbed ids. Never an exception or its text. structlog's global
configuration is neither read nor changed. A record's `evalsinks` attribute has its fields.
"""

import logging
from collections.abc import MutableMapping
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

from evalsinks.runtime.forks import fork_gate

if TYPE_CHECKING:
    from structlog.stdlib import BoundLogger

LOGGER_NAME = "evalsinks"

delivering = ContextVar("delivering", default=False)
"""True in our tasks and a sink's calls, whose logs must not become events for us to deliver."""


def warn(message: str, **details: object) -> None:
    logger().warning(message, **details)


@cache
@fork_gate
def logger(name: str = LOGGER_NAME) -> "BoundLogger":
    """structlog loads at the first call, since that takes 50 to 90 ms and a healthy run logs nothing."""
    from structlog.stdlib import BoundLogger

    return BoundLogger(logging.getLogger(name), [_render], {})


def is_loaded() -> bool:
    return bool(logger.cache_info().currsize)


def _render(_: object, level: str, event: MutableMapping[str, Any]) -> tuple[tuple[str], dict[str, Any]]:
    """The last processor, which gives the arguments of the standard logger's call."""
    shown = "; ".join(f"{name.replace('_', ' ')}: {_shown(value)}" for name, value in event.items() if name != "event")
    return (f"evalsinks: {event['event']}" + (f" ({shown})" if shown else ""),), {"extra": {"evalsinks": event}}


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{count} for {_shown(name)}" for name, count in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_shown, value))
    return text if (text := str(value)).isprintable() else repr(text)
