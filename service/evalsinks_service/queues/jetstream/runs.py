"""Live runs' batches in a stream, so that any replica can finish any run."""

import time
from collections.abc import AsyncIterator

from evalsinks.runtime.tasks import gather
from evalsinks_service.queues.base import QueueError, hashed_name
from evalsinks_service.queues.jetstream.client import RetryingClient, StoredMessage
from evalsinks_service.queues.jetstream.codec import CompressedBody, MessageCodec, header_of
from evalsinks_service.queues.jetstream.layout import StreamName

_READ_TOGETHER = 32


class StreamRunStore:
    """The `RunStore` on JetStream. Of several messages under one name, the first counts."""

    def __init__(self, jetstream: RetryingClient, stream: StreamName) -> None:
        self._jetstream, self._stream = jetstream, stream
        self._codec = MessageCodec(jetstream, stream)

    def _subject(self, run: str, name: str) -> str:
        return self._stream.subject(hashed_name(run), "item", name.replace("-", ".", 1))

    async def _content(self, stored: StoredMessage) -> bytes:
        header = header_of(stored.data)
        if header is None or (content := await self._codec.unpack(header, stored.data)) is None:
            raise QueueError("A batch of this run is damaged in the queue. Finish the run from a folder or bucket.")
        return content

    async def keep(self, run: str, name: str, content: bytes) -> bytes:
        if (kept := await self.read(run, name)) is None:
            await self._jetstream.append(
                self._subject(run, name), await self._codec.pack(await CompressedBody.of(content), hashed_name(run))
            )
            kept = await self.read(run, name)
        return content if kept is None else kept

    async def read(self, run: str, name: str) -> bytes | None:
        stored = await self._jetstream.first(self._stream.name, self._subject(run, name))
        return await self._content(stored) if stored else None

    async def batches(self, run: str) -> AsyncIterator[bytes]:
        name = self._stream.name
        subjects = await self._jetstream.subjects(name, self._subject(run, "batch-*"))
        for start in range(0, len(subjects), _READ_TOGETHER):
            some = subjects[start : start + _READ_TOGETHER]
            for stored in await gather(self._jetstream.first(name, subject) for subject in some):
                if stored is None:
                    raise QueueError("The run was forgotten while it was being read.")
                yield await self._content(stored)

    async def forget(self, run: str) -> None:
        await self._jetstream.purge(self._stream.name, self._stream.subject(hashed_name(run), ">"))

    async def forget_idle(self, seconds: float) -> None:
        # Not the stream's own max_age, which would take the early batches of a run that is still going.
        name, cutoff, after, seen = self._stream.name, time.time() - seconds, 0, set()
        while (stored := await self._jetstream.first(name, self._stream.subject(">"), after)) and stored.time < cutoff:
            after, run = stored.seq, self._stream.subject(stored.subject.split(".")[2], ">")
            if run not in seen and (last := await self._jetstream.last(name, run)) and last.time < cutoff:
                await self._jetstream.purge(name, run)
            seen.add(run)
