import asyncio
import os

from evalsinks import SinkError
from evalsinks.redaction.received import Packed
from evalsinks.redaction.stamps import next_stamp
from evalsinks.testing import MemorySink
from evalsinks_service.queues.jetstream.layout import sink_key

KEY = sink_key("memory")


def of_size(size, id="sized"):
    return Packed("report", f"{id}.json", os.urandom(size), next_stamp()).restore()


async def submit_together(queue, names, size=100):
    payloads = [of_size(size + place, name) for place, name in enumerate(names)]
    return payloads, await asyncio.gather(*(queue.submit(payload, is_unique=True) for payload in payloads))


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.02)


async def is_empty(queue, *streams):
    return not any([await queue.jetstream.first(stream.name, stream.subject(">")) for stream in streams])


class Fussy(MemorySink):
    error = None

    async def write(self, payload):
        if self.error and payload.key.startswith("bad"):
            raise SinkError(self.error)
        return await super().write(payload)
