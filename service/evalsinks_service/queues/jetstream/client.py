"""What nats-py's JetStream client lacks: retries through a change of leader, and failures as `QueueError`."""

import json
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

import anyio
import nats.errors
from nats.js import JetStreamContext
from nats.js.api import Header, StreamInfo
from nats.js.errors import APIError

from evalsinks_service.queues.base import QueueError
from evalsinks_service.queues.jetstream.connection import NatsConnection

T = TypeVar("T")

NO_STREAM = 10059
NO_CONSUMER = 10014
_NO_MESSAGE = 10037
# No responders; no peers yet; no leader; not the leader; offline; the same id is still being stored; a full inbox.
_TRANSIENT = {0, 10005, 10008, 10009, 10118, 10158, 10167}
_NO_ROOM = {10002, 10023, 10047, 10077}
RETRY_SECONDS = 20.0  # An election takes five to nine seconds.
_FIRST_TIMEOUT = 2.0
_NATS_HEADER_BYTES = 2048
_NOT_STORED = "The queue acknowledged a message without storing it."


class JetStreamError(QueueError):
    """A refusal by the server, with its error code and none of its text."""

    def __init__(self, code: int) -> None:
        full = "The queue is full. See the sinks' backlog, service.queue.max_bytes and the servers' storage."
        super().__init__(full if code in _NO_ROOM else f"JetStream refused a request, with error code {code}.")
        self.code = code


def require_leader(info: StreamInfo) -> None:
    """Raise unless the stream has a leader. Otherwise a follower has answered, and it may be behind."""
    if info.cluster and not info.cluster.leader:
        raise QueueError("The queue has no leader. Check that most of its nodes are up.")


class StoredMessage(NamedTuple):
    """nats-py's `RawStreamMsg`, with no field optional. `time` is in seconds since 1970."""

    subject: str
    seq: int
    time: float
    data: bytes


class RetryingClient:
    """JetStream calls on the current connection, retried while they fail transiently."""

    def __init__(self, connection: NatsConnection) -> None:
        self.connection = connection

    @property
    def max_data(self) -> int:
        """The largest body. Headers count towards the limit, nats-py ignores them, and an excess closes the client."""
        return min(self.connection.client.max_payload, 1 << 20) - _NATS_HEADER_BYTES

    async def call(self, request: Callable[[JetStreamContext], Awaitable[T]], retry_for: float = RETRY_SECONDS) -> T:
        """Make an idempotent request, and retry transient failures for `retry_for` seconds."""
        deadline, timeout = time.monotonic() + retry_for, _FIRST_TIMEOUT
        while True:
            code = 0
            try:
                if (client := self.connection.client).is_connected:
                    return await request(client.jetstream(timeout=min(timeout, retry_for)))
            except APIError as error:
                code = error.err_code or 0
            except TimeoutError:
                timeout = min(timeout * 1.5, 5)  # If the servers are only slow, repeats must not slow them further.
            except (nats.errors.Error, OSError, json.JSONDecodeError):
                pass
            if code not in _TRANSIENT:
                raise JetStreamError(code)
            if time.monotonic() > deadline:
                raise QueueError("The queue does not answer. Check that JetStream is on, and most of its nodes are up.")
            await anyio.sleep(0.1)

    async def publish(self, subject: str, data: bytes, id: str | None = None) -> int:
        """Store a message and return its sequence number, or that of one with this id in the last two minutes."""
        headers = {Header.MSG_ID.value: id or secrets.token_hex(12)}
        for _ in range(3):
            if sequence := (await self.call(lambda js: js.publish(subject, data, headers=headers))).seq:
                return sequence
            # The server remembers the id of a publish that it refused, and acknowledges a repeat without storing it.
            headers[Header.MSG_ID.value] = secrets.token_hex(12)
        raise QueueError(_NOT_STORED)

    async def append(self, subject: str, data: bytes) -> None:
        """Store a message without deduplication, where a duplicate does no harm."""
        if not (await self.call(lambda js: js.publish(subject, data))).seq:
            raise QueueError(_NOT_STORED)

    async def get(self, stream: str, sequence: int) -> StoredMessage | None:
        return await self._get(stream, sequence, None)

    async def first(
        self, stream: str, subject: str, after: int = 0, retry_for: float = RETRY_SECONDS
    ) -> StoredMessage | None:
        return await self._get(stream, after + 1, subject, retry_for)

    async def last(self, stream: str, subject: str) -> StoredMessage | None:
        return await self._get(stream, None, subject)

    async def _get(
        self, stream: str, sequence: int | None, subject: str | None, retry_for: float = RETRY_SECONDS
    ) -> StoredMessage | None:
        """Read a message from the stream's leader, so that it is never stale."""
        is_next = bool(sequence and subject)
        try:
            raw = await self.call(lambda js: js.get_msg(stream, sequence, subject, next=is_next), retry_for)
        except JetStreamError as error:
            if error.code == _NO_MESSAGE:
                return None
            raise
        return StoredMessage(
            raw.subject or "", raw.seq or 0, raw.time.timestamp() if raw.time else 0.0, raw.data or b""
        )

    async def info(self, stream: str, subjects: str | None = None, retry_for: float = RETRY_SECONDS) -> StreamInfo:
        return await self.call(lambda js: js.stream_info(stream, subjects), retry_for)

    async def subjects(self, stream: str, matching: str) -> list[str]:
        """The subjects that have a message. They come 100,000 at a time, and `stream_info` takes no offset."""
        found: list[str] = []

        async def next_page(_: JetStreamContext) -> tuple[StreamInfo, int]:
            body = json.dumps({"subjects_filter": matching, "offset": len(found)}).encode()
            reply = await self.connection.client.request(f"$JS.API.STREAM.INFO.{stream}", body, 5)
            if "error" in (answer := json.loads(reply.data)):
                raise APIError(err_code=answer["error"].get("err_code"))
            return StreamInfo.from_response(answer), answer["total"]

        while True:
            info, total = await self.call(next_page)
            require_leader(info)
            found += info.state.subjects or ()
            if not info.state.subjects or len(found) >= total:
                return found

    async def delete(self, stream: str, sequence: int) -> None:
        await self.call(lambda js: js.delete_msg(stream, sequence))

    async def purge(self, stream: str, subject: str) -> None:
        await self.call(lambda js: js.purge_stream(stream, subject=subject))
