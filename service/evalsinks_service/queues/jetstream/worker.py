"""Delivering one sink's messages. The attempt, its error classes and the back-off are the library's."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import msgspec
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from evalsinks import Failure, Outcome
from evalsinks.delivery.outlet import Attempt, Outlet
from evalsinks.delivery.policy import Policy, back_off
from evalsinks_service.logs import describe, log
from evalsinks_service.queues.base import QueueError
from evalsinks_service.queues.jetstream.layout import sink_key
from evalsinks_service.queues.jetstream.parcels import Described, Label, label_of
from evalsinks_service.queues.jetstream.queue import HEALTH, JetStreamQueue

_PULL_SECONDS = 1.0
_LONGEST_PROBE_PAUSE = 2.0  # Short, so that a few payloads which always fail cannot use up all the probes.
_HEALTH_SECONDS = 5.0
_MAX_BYTES_IN_FLIGHT = 64 << 20
_DAMAGED = Failure("damaged", "The queue's copy is damaged, or from a later release, so it was not sent.")


class Consumer:
    """It claims a round ahead, so the sink never waits for the queue. While the sink fails, it sends one at a time."""

    def __init__(
        self, queue: JetStreamQueue, outlet: Outlet, policy: Policy, on_delivered: Callable[[str, int], None]
    ) -> None:
        self._queue, self._outlet, self._policy, self._on_delivered = queue, outlet, policy, on_delivered
        self._key = sink_key(outlet.name)
        self._clock = asyncio.get_running_loop().time
        self._held: dict[asyncio.Task[None], Msg] = {}
        self._changed = asyncio.Condition()
        self._client: Client | None = None
        self._inbox, self._pulls, self._awaited = "", 0, 0
        self._width = policy.concurrency
        self._writing = self._bytes = self._settling = 0
        self._failures, self._failed_at, self._paused_until, self._health_due = 0, 0.0, 0.0, 0.0
        self._tasks: list[asyncio.Task[None]] = []
        self._is_stopping = False

    async def start(self) -> None:
        await self._queue.layout.prepare_consumer(self._queue.api, self._key)
        self._outlet.open()
        self._tasks = [asyncio.create_task(self._pull_for_ever()), asyncio.create_task(self._keep_claims())]

    async def stop(self, patience: float) -> None:
        """Finish what is under way, within the time. The rest goes back to the queue."""
        self._is_stopping = True
        self._tasks[0].cancel()
        if self._held:
            await asyncio.wait(self._held, timeout=patience)
        self._tasks[1].cancel()
        for task, message in list(self._held.items()):
            task.cancel()
            await self._tell(message, b"-NAK")
        await self._outlet.close()

    def _room(self) -> int:
        """How many messages to ask for. Asking for several at once spares the servers a synced write for each."""
        if self._failures:
            return 1 - len(self._held)
        room = min(2 * self._width + self._settling, 4 * self._width) - len(self._held)
        return room if 2 * room >= self._width else 0

    async def _pull_for_ever(self) -> None:
        while not self._is_stopping:
            async with self._changed:
                await self._changed.wait_for(lambda: self._room() > 0)
            if (pause := self._paused_until - self._clock()) > 0:
                await asyncio.sleep(min(pause, _PULL_SECONDS))
                continue
            try:
                await self._pull(max(1, self._room()))
            except (nats.errors.Error, OSError):  # TimeoutError too: the consumer is leaderless, or was deleted.
                await asyncio.sleep(0.2)
                with suppress(QueueError):
                    await self._queue.layout.prepare_consumer(self._queue.api, self._key)

    async def _pull(self, count: int) -> None:
        """Messages start as they arrive. This returns when all have come, or the request has lapsed."""
        if (client := self._queue.api.connection.client) is not self._client:
            self._inbox = client.new_inbox()
            await client.subscribe(f"{self._inbox}.*", cb=self._arrive)
            self._client = client
        self._pulls, self._awaited = self._pulls + 1, count
        await client.publish(
            f"$JS.API.CONSUMER.MSG.NEXT.{self._queue.layout.queue.name}.{self._key}",
            msgspec.json.encode({"batch": count, "expires": int(_PULL_SECONDS * 1e9)}),
            f"{self._inbox}.{self._pulls}",
        )
        async with asyncio.timeout(2 * _PULL_SECONDS), self._changed:
            await self._changed.wait_for(lambda: self._awaited <= 0)

    async def _arrive(self, message: Msg) -> None:
        if message.reply and self._is_stopping:
            await self._tell(message, b"-NAK")
        elif message.reply:
            self._awaited -= 1
            self._held[asyncio.create_task(self._handle(message))] = message
        elif message.subject.endswith(f".{self._pulls}") and (message.headers or {}).get("Status") == "408":
            self._awaited = 0
        await self._wake()

    async def _wake(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    async def _keep_claims(self) -> None:
        """Otherwise the server would give a slow write's payload to another worker as well."""
        while True:
            await asyncio.sleep(self._queue.layout.settings.ack_wait / 3)
            for message in list(self._held.values()):
                await self._tell(message, b"+WPI")

    async def _tell(self, message: Msg, what: bytes) -> None:
        with suppress(nats.errors.Error, OSError):  # If this is lost, the message comes again.
            await self._queue.api.connection.client.publish(message.reply, what)

    async def _later(self, message: Msg, seconds: float) -> None:
        await self._tell(message, b'-NAK {"delay": %d}' % (seconds * 1e9))

    async def _handle(self, message: Msg) -> None:
        try:
            await self._deliver(message)
        except Exception as error:
            if not isinstance(error, QueueError):
                log.error("a message could not be handled, and will come again", **describe(error))
            await self._later(message, back_off(message.metadata.num_delivered))
        finally:
            del self._held[asyncio.current_task()]  # type: ignore[arg-type]
            await self._wake()

    async def _deliver(self, message: Msg) -> None:
        queue, key, attempts = self._queue, self._key, message.metadata.num_delivered
        label = label_of(message.data)
        if label is None or (described := label.payload) is None:
            await queue.bury(key, message.data, _DAMAGED)
            await self._tell(message, b"+ACK")
            return
        for sequence in described.after:
            if await queue.api.get(queue.layout.queue.name, seq=sequence):
                await self._later(message, back_off(attempts))
                return
        async with self._slot(label.size):
            started = self._clock()
            attempt = await self._attempt(label, described, message.data, is_repeat=attempts > 1)
        self._settling += 1
        try:
            await self._wake()
            await self._note(attempt, started)
            await self._settle(message, label, described, attempt)
        finally:
            self._settling -= 1

    async def _settle(self, message: Msg, label: Label, described: Described, attempt: Attempt) -> None:
        """The outcome is stored before the message is let go, so a delivery is never in neither place."""
        queue, key, attempts, failure = self._queue, self._key, message.metadata.num_delivered, attempt.failure
        if not attempt.is_final:
            await queue.record(described.identity, key, Outcome("pending", attempts, failure))
            await self._later(message, max(back_off(attempts), attempt.retry_after))
            return
        if failure:
            await queue.bury(key, message.data, failure)
            log.warning("a payload is kept as a dead letter", sink=self._outlet.name, error=str(failure))
        await queue.record(
            described.identity, key, Outcome("dead" if failure else "delivered", attempts, failure, attempt.notes)
        )
        await self._tell(message, b"+ACK")
        if not failure:
            await queue.parcels.discard(label)

    @asynccontextmanager
    async def _slot(self, size: int) -> AsyncIterator[None]:
        async with self._changed:
            await self._changed.wait_for(lambda: self._writing < self._width and self._bytes < _MAX_BYTES_IN_FLIGHT)
            self._writing, self._bytes = self._writing + 1, self._bytes + size
        try:
            if (pause := self._paused_until - self._clock()) > 0:
                await asyncio.sleep(pause)
            yield
        finally:
            self._writing, self._bytes = self._writing - 1, self._bytes - size

    async def _attempt(self, label: Label, described: Described, data: bytes, *, is_repeat: bool) -> Attempt:
        body = await self._queue.parcels.unpack(label, data)
        payload = None if body is None else described.restore(body)
        if payload is None or is_repeat:  # The acknowledgement may be all that was lost.
            earlier = await self._queue.recorded(described.identity, self._key)
            if earlier and earlier.state == "delivered":
                return Attempt(None, earlier.notes)
        if payload is None:
            return Attempt(_DAMAGED)
        attempt = await self._outlet.write(payload)
        if attempt.failure is None:
            self._queue.delivered[self._outlet.name] += 1
            self._on_delivered(self._outlet.name, payload.stamp)
        return attempt

    async def _note(self, attempt: Attempt, started: float) -> None:
        """Set the pace, and tell the replicas when the sink's health changes."""
        now, was_failing = self._clock(), self._failures > 0
        if attempt.is_final:
            self._failures, self._width = 0, min(self._width + 1, self._policy.concurrency)
        else:
            self._queue.retried[self._outlet.name] += 1
            if started >= self._failed_at:  # Attempts that were under way together count as one failure.
                self._failures += 1
                if self._failures == 3:
                    log.warning(
                        "a sink is failing; its payloads are kept", sink=self._outlet.name, error=str(attempt.failure)
                    )
            pause = max(min(back_off(self._failures), _LONGEST_PROBE_PAUSE), attempt.retry_after)
            self._width, self._failed_at, self._paused_until = 1, now, max(self._paused_until, now + pause)
        if was_failing != (self._failures > 0) or now > self._health_due:
            self._health_due = now + _HEALTH_SECONDS
            health = Outcome("delivered") if attempt.is_final else Outcome("pending", self._failures, attempt.failure)
            await self._queue.record(HEALTH, self._key, health)
