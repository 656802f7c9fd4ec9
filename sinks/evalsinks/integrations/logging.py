"""`logging.getLogger().addHandler(EventHandler(router))`"""

import logging
from contextlib import suppress
from typing import Any

from evalsinks.api.blocking import BlockingRouter
from evalsinks.api.router import Router
from evalsinks.integrations import log_records
from evalsinks.integrations.structlog import has_processor


class EventHandler(logging.Handler):
    """Emits each record as an event. It uses no formatter, and leaves the router open when it is closed."""

    def __init__(self, router: Router | BlockingRouter, level: int | str = logging.NOTSET) -> None:
        super().__init__(level)
        self.router = router

    def handle(self, record: logging.LogRecord) -> bool:
        """Takes no lock, which a producer that is being slowed would hold against every other thread."""
        kept = self.filter(record)
        if kept:
            self.emit(kept if isinstance(kept, logging.LogRecord) else record)
        return bool(kept)

    def emit(self, record: logging.LogRecord) -> None:
        # Not `handleError`, which prints the message and its arguments.
        with suppress(Exception):
            origin = log_records.origin(record.name or "")
            if origin != "evalsinks" and not (origin == "structlog" and has_processor(self.router)):
                self.router.emit(self.context() | log_records.event_of(record, is_formatted=origin != "application"))

    def context(self) -> dict[str, Any]:
        """Fields to add to each event. A subclass may give some."""
        return {}
