import secrets
from contextlib import AsyncExitStack

import pytest

from evalsinks.delivery.abilities import kinds_of
from evalsinks.delivery.guard import GuardedSink
from evalsinks.delivery.settings import DeliverySettings
from evalsinks_service.queues.jetstream.queue import open_queue
from evalsinks_service.queues.jetstream.worker import run_workers
from evalsinks_service.settings import QueueSettings
from tests.support.nats import Cluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("nats")) as nodes:
        yield nodes


class Harness:
    """Queues and workers in this process, on streams of the test's own."""

    def __init__(self, cluster, stack):
        self.name, self._cluster, self._stack = f"t{secrets.token_hex(4)}", cluster, stack

    async def queue(self, *sinks, **changes):
        """Each of `sinks` is a sink, or the name of one that takes the usual kinds."""
        settings = QueueSettings(**{"url": self._cluster.url, "name": self.name, "max_bytes": 32 << 20, **changes})
        kinds = {getattr(sink, "name", sink): kinds_of(sink) for sink in sinks or ["memory"]}
        return await self._stack.enter_async_context(open_queue(settings, kinds))

    async def work(self, queue, sink, on_delivered=lambda name, stamp: None, **limits):
        settings = DeliverySettings(**limits)
        running = run_workers(queue, [GuardedSink(sink, sink.name, settings)], settings, on_delivered, 5)
        return (await self._stack.enter_async_context(running))[0]


@pytest.fixture
async def harness(cluster, isolated_environment, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    async with AsyncExitStack() as stack:
        yield Harness(cluster, stack)
