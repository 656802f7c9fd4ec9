"""Our own log, on the standard `evalsinks` logger, which the application configures.

Give it fixed words, numbers, sink names and scrubbed ids. Never an exception or its text. A record's `evalsinks`
attribute has the same as fields, for structlog; importing that here would stall the caller's loop at the first warning.
"""

import logging
from contextvars import ContextVar

LOGGER_NAME = "evalsinks"

delivering = ContextVar("delivering", default=False)
"""True in a sink's calls and in the tasks that they start, whose logs must not become events for it to deliver."""


def warn(message: str, **details: object) -> None:
    shown = "; ".join(f"{name.replace('_', ' ')}: {_shown(value)}" for name, value in details.items())
    text = f"evalsinks: {message}" + (f" ({shown})" if shown else "")
    logging.getLogger(LOGGER_NAME).warning(text, extra={"evalsinks": {"event": message, **details}})


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{count} for {_shown(name)}" for name, count in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_shown, value))
    return text if (text := str(value)).isprintable() else repr(text)
