"""A worker's events, from a direct call, from `logging` and from structlog. They go to ./reports/events/."""

import logging

import structlog

from evalsinks import BlockingRouter, Redactor
from evalsinks.integrations.logging import EventHandler
from evalsinks.integrations.structlog import EventProcessor

router = BlockingRouter(redactor=Redactor(allow_fields=["reason"]))  # It closes at exit.
logging.getLogger().addHandler(EventHandler(router))
structlog.configure(processors=[EventProcessor(router), structlog.processors.KeyValueRenderer()])

router.emit({"event": "job finished", "job": "refund-17", "seconds": 1.2, "prompt": "Where is my refund?"})
logging.getLogger("worker").warning("job %s is late", "refund-18")
structlog.get_logger().info("job skipped", reason="the queue is paused", owner="ann@example.org")
