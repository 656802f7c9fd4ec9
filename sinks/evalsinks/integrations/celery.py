"""`instrument(router)`, in the module that makes the Celery app."""

import logging
from collections.abc import Callable
from typing import Any

from celery import current_task, signals

from evalsinks.api.blocking import BlockingRouter
from evalsinks.integrations.logging import EventHandler

_FLUSH_SECONDS = 10.0


def instrument(router: BlockingRouter, *, level: int | str | None = logging.NOTSET) -> None:
    """Send a worker's log records as events, unless `level` is None, and lose no event when a child is recycled.

    A task's events are durable before it is reported done. Children leave them in the state folder, and the main
    process, which lives longer, makes objects of them and sends those. The router closes with the worker.
    """
    if not isinstance(router, BlockingRouter):
        raise TypeError("Celery's workers need a BlockingRouter")
    worker = _Worker(router, None if level is None else _TaskHandler(router, level))
    receivers: list[tuple[Any, Callable[..., None]]] = [
        (signals.celeryd_after_setup, worker.attach),
        (signals.worker_ready, worker.start),
        (signals.worker_process_init, worker.start_child),
        (signals.task_postrun, worker.flush),
        (signals.worker_process_shutdown, worker.end_child),
        (signals.worker_shutdown, worker.end),
    ]
    for signal, receiver in receivers:
        signal.connect(receiver, weak=False, dispatch_uid=f"evalsinks-{id(router)}")


class _TaskHandler(EventHandler):
    def context(self) -> dict[str, Any]:
        return {"task_name": current_task.name, "task_id": current_task.request.id} if current_task else {}


class _Worker:
    def __init__(self, router: BlockingRouter, handler: EventHandler | None) -> None:
        self._router, self._handler = router, handler

    def attach(self, **_: object) -> None:
        """After Celery's own set-up, which removes the handlers that it finds."""
        for logger in self._loggers():
            already = any(getattr(handler, "router", None) is self._router for handler in logger.handlers)
            if self._handler and not already and (logger is logging.root or not logger.propagate):
                logger.addHandler(self._handler)

    def _loggers(self) -> list[logging.Logger]:
        return [logging.root, logging.getLogger("celery.task")]

    def start(self, **_: object) -> None:
        self.attach()
        self._router.__enter__()

    def start_child(self, **_: object) -> None:
        self._router._events.is_relayed = True
        self.attach()

    def flush(self, **_: object) -> None:
        self._router.flush(_FLUSH_SECONDS)

    def end_child(self, **_: object) -> None:
        self._close(hurried=True)

    def end(self, **_: object) -> None:
        self._close(hurried=False)

    def _close(self, *, hurried: bool) -> None:
        if self._handler:
            for logger in self._loggers():
                logger.removeHandler(self._handler)
        self.flush()
        self._router.close(hurried=hurried)
