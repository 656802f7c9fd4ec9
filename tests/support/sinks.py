"""Sinks that misbehave on demand."""

import asyncio

from evalsinks import SinkError
from evalsinks.testing import MemorySink


class ScriptedSink(MemorySink):
    """`fault(payload)` gives an exception to raise, or None. While `gate` is clear, writes hang."""

    def __init__(self, name="scripted", fault=lambda payload: None):
        super().__init__(name)
        self.fault = fault
        self.attempts = []
        self.gate = asyncio.Event()
        self.gate.set()
        self.under_way = self.most_under_way = 0

    async def write(self, payload):
        self.attempts.append((payload.key, payload.digest, payload.stamp))
        self.under_way += 1
        self.most_under_way = max(self.most_under_way, self.under_way)
        try:
            await self.gate.wait()
            await asyncio.sleep(0)
            if error := self.fault(payload):
                raise error
            return await super().write(payload)
        finally:
            self.under_way -= 1

    def heal(self):
        self.fault = lambda payload: None
        self.gate.set()


def down(name="scripted", kind="unavailable"):
    return ScriptedSink(name, lambda payload: SinkError(kind))


def hung(name="scripted"):
    sink = ScriptedSink(name)
    sink.gate.clear()
    return sink


def failing_first(times, error, name="scripted"):
    errors = iter([error] * times)
    return ScriptedSink(name, lambda payload: next(errors, None))


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)
