"""Claiming one sink's messages, keeping the claims alive, and giving each message up or back."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

import msgspec
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from evalsinks.delivery.guard import GuardedSink
from evalsinks.delivery.settings import DeliverySettings, back_off
from evalsinks_service.logs import describe, log
from evalsinks_service.queues.base import QueueError
from evalsinks_service.queues.jetstream.courier import Claim, Courier
from evalsinks_service.queues.jetstream.layout import sink_key
from evalsinks_service.queues.jetstream.pace import Pace
from evalsinks_service.queues.jetstream.parcels import Label, label_of
from evalsinks_service.queues.jetstream.queue import JetStreamQueue

_PULL_SECONDS = 1.0


class Consumer:
    """It claims a round ahead, so the sink never waits for the queue. While the sink fails, it holds one message."""

    def __init__(
        self,
        queue: JetStreamQueue,
        outlet: GuardedSink,
        policy: DeliverySettings,
        on_delivered: Callable[[str, int], None],
    ) -> None:
        self._queue, self._outlet, self._key = queue, outlet, sink_key(outlet.name)
        self._pace = Pace(policy.concurrency)
        self._changed = asyncio.Event()
        self._courier = Courier(queue, outlet, self._pace, self._changed.set, on_delivered)
        self._held: dict[asyncio.Task[None], tuple[Msg, Claim]] = {}
        self._client: Client | None = None
        self._inbox, self._pulls, self._awaited = "", 0, 0
        self._per_message = 1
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
        for task, (message, _) in list(self._held.items()):
            task.cancel()
            await self._tell(message, b"-NAK")
        await self._outlet.close()

    def _room(self) -> int:
        """How many messages to ask for. Asking for several at once spares the servers a synced write for each."""
        if self._pace.failures:
            return 1 - len(self._held)
        width, unattempted = self._pace.width, sum(claim.unattempted for _, claim in self._held.values())
        payloads = min(2 * width - unattempted, (4 * width - len(self._held)) * self._per_message)
        return math.ceil(payloads / self._per_message) if 2 * payloads >= width else 0

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _pull_for_ever(self) -> None:
        while not self._is_stopping:
            await self._until(lambda: self._room() > 0)
            if (pause := self._pace.pause) > 0:
                await asyncio.sleep(min(pause, _PULL_SECONDS))
                continue
            try:
                await self._pull(self._room())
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
        async with asyncio.timeout(2 * _PULL_SECONDS):
            await self._until(lambda: self._awaited <= 0)

    async def _arrive(self, message: Msg) -> None:
        if message.reply and self._is_stopping:
            await self._tell(message, b"-NAK")
        elif message.reply:
            label, about = label_of(message.data) or Label(0), message.metadata
            self._awaited, self._per_message = self._awaited - 1, len(label.payloads) or 1
            claim = Claim(
                label, message.data, about.sequence.stream, about.num_delivered, self._per_message, not self._held
            )
            self._held[asyncio.create_task(self._handle(message, claim))] = message, claim
        elif message.subject.endswith(f".{self._pulls}") and (message.headers or {}).get("Status") == "408":
            self._awaited = 0
        self._changed.set()

    async def _keep_claims(self) -> None:
        """Otherwise the server would give a slow write's payload to another worker as well."""
        while True:
            await asyncio.sleep(self._queue.layout.settings.ack_wait / 3)
            for message, _ in list(self._held.values()):
                await self._tell(message, b"+WPI")

    async def _tell(self, message: Msg, what: bytes) -> None:
        with suppress(nats.errors.Error, OSError):  # If this is lost, the message comes again.
            await self._queue.api.connection.client.publish(message.reply, what)

    async def _handle(self, message: Msg, claim: Claim) -> None:
        try:
            if await self._is_settled(claim):
                await self._tell(message, b"+ACK")
                if not claim.count("dead"):  # A dead letter has the same chunks.
                    await self._queue.parcels.discard(claim.label)
            else:
                seconds = max(back_off(claim.attempts), claim.retry_after)
                await self._tell(message, b'-NAK {"delay": %d}' % (seconds * 1e9))
        finally:
            del self._held[asyncio.current_task()]  # type: ignore[arg-type]
            self._changed.set()

    async def _is_settled(self, claim: Claim) -> bool:
        try:
            return await self._courier.deliver(claim)
        except Exception as error:
            if not isinstance(error, QueueError):
                log.error("a message could not be handled, and will come again", **describe(error))
            return False
