"""Says at the start of a run that a collector is down.

A folder or bucket is tried at once, with `run.json`. A collector has no use for that, and would first be tried when a
sample ends, which can be an hour later.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from evalsinks import logs
from evalsinks.api import wiring
from evalsinks.api.blocking import BlockingRouter
from evalsinks.delivery.sink import SinkError
from evalsinks.destinations.otel import OTelSink

_PATIENCE = 5.0


@contextmanager
def checking_collectors(router: BlockingRouter) -> Iterator[None]:
    """Check in the background, on the loop that owns the sinks' connections. Leaving cancels what is unanswered."""
    named = zip(router.sinks, wiring.addresses(router.sinks, router.redactor), strict=True)
    collectors = [(sink, address.name) for sink, address in named if isinstance(sink, OTelSink)]

    async def begin() -> list[asyncio.Task[None]]:
        return [asyncio.create_task(_check(*each)) for each in collectors]

    async def cancel() -> None:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    portal = router._started()
    tasks = portal.call(begin)
    try:
        yield
    finally:
        portal.call(cancel)


async def _check(sink: OTelSink, name: str) -> None:
    problem = "timeout"
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(sink.check(), _PATIENCE)
            return
    except SinkError as error:
        problem = str(error)
    logs.warn("a sink is failing; its payloads will be kept and retried", sink=name, error=problem)
