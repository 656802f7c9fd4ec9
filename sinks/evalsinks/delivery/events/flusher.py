"""Handing spools that are ready to the outbox, whichever process wrote them."""

import asyncio
import errno
from contextlib import suppress
from pathlib import Path

from evalsinks import logs
from evalsinks.delivery.events.spool import OBJECT_BYTES, Spool, is_spool
from evalsinks.delivery.events.stream import EventStream
from evalsinks.delivery.outbox.outbox import Outbox, OutboxFullError
from evalsinks.delivery.outcomes import Delivery
from evalsinks.delivery.storage.disk import STORAGE_ERRORS
from evalsinks.redaction.events.sealing import seal_object
from evalsinks.redaction.payload import Payload
from evalsinks.redaction.stamps import next_stamp
from evalsinks.runtime.executor import DaemonExecutor as Threads

SCAN_SECONDS = 5.0
_MEMORY_SECONDS = 1.0


class SpoolFlusher:
    def __init__(self, stream: EventStream, outbox: Outbox, *, durable_only: bool) -> None:
        self._stream, self._writer, self._outbox = stream, stream.writer, outbox
        self._durable_only = durable_only
        self._thread = Threads(1)
        self._loop = asyncio.get_running_loop()
        self._ready, self._finishing = asyncio.Event(), asyncio.Event()
        self._is_hurried = False
        self._memory_turn = asyncio.Lock()
        self._at_risk: list[Delivery] = []
        self._kept: dict[Path, Delivery] = {}
        """Spools that are being delivered from memory, and stay until every sink has them."""
        self._unreadable: set[Path] = set()
        self._writer.on_ready = self._wake
        self._task = asyncio.create_task(self._run())

    def _wake(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._ready.set)

    async def finish(self) -> None:
        """Take no more events, and make objects of all that there are. Cancelling it leaves the spools for later."""
        self._finishing.set()
        self._ready.set()
        try:
            await asyncio.wait([self._task])
        finally:
            self._is_hurried = True

    async def send_from_memory(self) -> bool:
        """Give the events that are not durable their chance. Returns whether all of them, ever, are safe now."""
        if self._writer is not self._stream.writer:  # This is a forked child, which has no lanes.
            return not self._stream.writer.has_used_memory
        async with self._memory_turn:
            while self._writer.in_memory:
                delivery = self._outbox.new_delivery()
                self._at_risk.append(delivery)
                await self._outbox.accept(await self._thread.run(self._take_from_memory), delivery)
            self._at_risk = [each for each in self._at_risk if not (each.durable or each.receipt.ok)]
            return not self._at_risk

    def _take_from_memory(self) -> Payload:
        lines = bytearray()
        while self._writer.in_memory and len(lines) < OBJECT_BYTES:
            lines += self._writer.in_memory.popleft()
        return seal_object(self._writer.name, next(self._writer.sequence), bytes(lines), next_stamp())

    async def _run(self) -> None:
        with suppress(OSError):  # The first event will try again, and say so.
            await self._thread.run(self._writer.prepare, self._outbox.group)
        while not self._finishing.is_set():
            self._ready.clear()
            await self._send(young_too=False)
            await _wait(self._ready, SCAN_SECONDS)
            if self._writer.in_memory:
                await _wait(self._finishing, _MEMORY_SECONDS)
        await asyncio.wrap_future(self._stream.close())
        await self._send(young_too=not self._stream.is_relayed)

    async def _send(self, *, young_too: bool) -> None:
        try:
            await self.send_from_memory()
            await self._send_spools(young_too=young_too)
        except Exception as error:
            logs.warn("handing events to the outbox failed, and will be tried again", error=type(error).__name__)

    async def _send_spools(self, *, young_too: bool) -> None:
        paths = await self._thread.run(self._outbox.group.spools)
        self._kept = {path: self._kept[path] for path in paths if path in self._kept}
        for path in filter(is_spool, paths):
            if self._is_hurried:
                return
            try:
                if path not in self._unreadable:
                    await self._send_spool(path, young_too=young_too)
            except OutboxFullError:
                self._refuse_more()
                return
            except STORAGE_ERRORS as error:
                if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                    continue  # There may be room by the next scan.
                self._unreadable.add(path)
                logs.warn("a file of events cannot be opened, and is left as it is", file=path.name)
        if not self._kept or self._outbox.is_durable:
            self._writer.refusal = None

    async def _send_spool(self, path: Path, *, young_too: bool) -> None:
        if path in self._kept and not self._kept[path].receipt.ok:
            return
        spool = await self._thread.run(self._claim_if_due, path, young_too=young_too or path in self._kept)
        if spool is None:
            return
        is_safe = self._kept.pop(path, None) is not None
        try:
            if not is_safe:
                payload = await self._thread.run(spool.as_payload)
                is_safe = payload is None or await self._accept(path, payload)
        finally:
            await self._thread.run(spool.release, remove=is_safe)

    def _claim_if_due(self, path: Path, *, young_too: bool) -> Spool | None:
        with self._writer.looking:
            spool = Spool.claim(path, create=False)
            if spool is None or young_too or not spool.seconds_left:
                return spool
            spool.release()
        return None

    async def _accept(self, path: Path, payload: Payload) -> bool:
        delivery = self._outbox.new_delivery()
        ticket = await self._outbox.accept(payload, delivery, durable_only=self._durable_only)
        if ticket.durable or delivery.receipt.ok:
            return True
        self._kept[path] = delivery
        self._refuse_more()
        return False

    def _refuse_more(self) -> None:
        self._writer.refusal = OSError(errno.EFBIG, "the outbox takes no more")


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
