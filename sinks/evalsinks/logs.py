"""Our own log: structlog's calls over the standard `evalsinks` logger, which the application configures.

Give it fixed words, numbers, sink names and scrubbed ids. Never an exception or its text.
"""

import logging
from functools import cache
from typing import Any

LOGGER_NAME = "evalsinks"


def _render(logger: object, method: str, event: Any) -> tuple[tuple[str], dict[str, Any]]:
    message = event.pop("event")
    details = " ".join(f"{name}={value!r}" for name, value in event.items())
    text = f"evalsinks: {message}" + (f" ({details})" if details else "")
    return (text,), {"extra": {"evalsinks": {"event": message, **event}}}


@cache
def _logger() -> Any:
    import structlog  # A tenth of a second, which a healthy process never needs to spend.

    return structlog.stdlib.BoundLogger(logging.getLogger(LOGGER_NAME), processors=[_render], context={})


def warn(message: str, **details: object) -> None:
    _logger().warning(message, **details)
