"""The service's log: a JSON object a line, on standard error."""

import logging
import sys
import traceback
from typing import Any

import structlog
from structlog.typing import EventDict

from evalsinks import Redactor
from evalsinks.runtime.logs import logger

log = logger("evalsinks.service")


def describe(error: BaseException) -> dict[str, Any]:
    """An exception's type and frames. Its text could quote a request."""
    frames = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]
    return {"error": type(error).__name__, "frames": frames}


class _JsonLines(logging.Formatter):
    """Of another library's record, only the first line of the template is kept: arguments can hold anything."""

    def __init__(self, redactor: Redactor) -> None:
        super().__init__()
        self._redactor = redactor
        self._add_time = structlog.processors.TimeStamper("iso", utc=True)
        self._render = structlog.processors.JSONRenderer()

    def format(self, record: logging.LogRecord) -> str:
        event: EventDict = dict(getattr(record, "evalsinks", {}))
        if not event:
            template = record.msg if isinstance(record.msg, str) else type(record.msg).__name__
            event["event"] = self._redactor.scrub(template.partition("\n")[0])
        if record.exc_info and record.exc_info[1]:
            event.update(describe(record.exc_info[1]))
        event.update(level=record.levelname.lower(), logger=record.name)
        return str(self._render(None, "", self._add_time(None, "", event)))


def configure(redactor: Redactor) -> None:
    redactor.scrub("")  # Making the scrubber may itself log.
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonLines(redactor))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("evalsinks").setLevel(logging.INFO)
    logging.captureWarnings(True)
