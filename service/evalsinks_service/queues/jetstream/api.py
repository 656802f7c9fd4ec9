"""JetStream's requests, repeated through a change of leader, with every failure as `QueueError`."""

import asyncio
import secrets
from datetime import datetime
from typing import Any

import msgspec
import nats.errors

from evalsinks_service.queues.base import QueueError
from evalsinks_service.queues.jetstream.connection import Connection

NO_STREAM = 10059
NO_CONSUMER = 10014
_NO_MESSAGE = 10037
# No peers yet; no leader; not the leader; offline; the same id is still being stored; the stream's inbox is full.
_NOT_YET = {10005, 10008, 10009, 10118, 10158, 10167}
_NO_ROOM = {10002, 10023, 10047, 10077}
_PATIENCE = 20.0  # An election takes five to nine seconds.
_ONE_TRY = 2.0
_HEADER_ROOM = 2048
_NOT_STORED = "The queue acknowledged a message without storing it."


class ApiError(QueueError):
    def __init__(self, code: int) -> None:
        full = "The queue is full. See the sinks' backlog, service.queue.max_bytes and the servers' storage."
        super().__init__(full if code in _NO_ROOM else f"JetStream refused a request, with error code {code}.")
        self.code = code


def require_leader(info: dict[str, Any]) -> None:
    """A stream without one is described by a node that may be behind."""
    if "cluster" in info and not info["cluster"].get("leader"):
        raise QueueError("The queue has no leader. Check that most of its nodes are up.")


class Stored(msgspec.Struct):
    subject: str
    seq: int
    time: datetime
    data: bytes = b""


class Api:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @property
    def max_data(self) -> int:
        """Headers count towards the server's limit, but nats-py checks only the body, and an excess closes it."""
        return min(self.connection.client.max_payload, 1 << 20) - _HEADER_ROOM

    async def request(
        self, subject: str, data: bytes, headers: dict[str, str] | None = None, patience: float = _PATIENCE
    ) -> dict[str, Any]:
        """Only for what may be done twice."""
        clock = asyncio.get_running_loop().time
        deadline, timeout = clock() + patience, _ONE_TRY
        while True:
            try:
                if (client := self.connection.client).is_connected:
                    reply = await client.request(subject, data, min(timeout, patience), headers=headers)
                    answer: dict[str, Any] = msgspec.json.decode(reply.data or b"{}")
                    if "error" not in answer:
                        return answer
                    if (code := answer["error"].get("err_code", 0)) not in _NOT_YET:
                        raise ApiError(code)
            except TimeoutError:
                timeout = min(timeout * 1.5, 5)  # If the servers are only slow, repeats must not slow them further.
            except (nats.errors.Error, OSError):
                pass
            if clock() > deadline:
                raise QueueError("The queue does not answer. Check that JetStream is on, and most of its nodes are up.")
            await asyncio.sleep(0.1)

    async def call(self, name: str, /, patience: float = _PATIENCE, **body: object) -> dict[str, Any]:
        return await self.request(f"$JS.API.{name}", msgspec.json.encode(body), patience=patience)

    async def publish(self, subject: str, data: bytes, id: str | None = None) -> int:
        """Its sequence number once it is stored. One with the same id in the last two minutes stands for it."""
        id = id or secrets.token_hex(12)
        for _ in range(3):
            answer = await self.request(subject, data, {"Nats-Msg-Id": id})
            if answer.get("seq"):
                return int(answer["seq"])
            # The server remembers the id of a publish that it refused, and acknowledges a repeat without storing it.
            id = secrets.token_hex(12)
        raise QueueError(_NOT_STORED)

    async def append(self, subject: str, data: bytes) -> None:
        """For where a double does no harm. Without an id, the server has none to remember."""
        if not (await self.request(subject, data)).get("seq"):
            raise QueueError(_NOT_STORED)

    async def get(self, stream: str, patience: float = _PATIENCE, **which: object) -> Stored | None:
        """From the leader, so that it is never stale."""
        try:
            answer = await self.call(f"STREAM.MSG.GET.{stream}", patience, **which)
        except ApiError as error:
            if error.code == _NO_MESSAGE:
                return None
            raise
        return msgspec.convert(answer["message"], Stored)

    async def first(self, stream: str, subject: str, after: int = 0, patience: float = _PATIENCE) -> Stored | None:
        return await self.get(stream, patience, seq=after + 1, next_by_subj=subject)

    async def subjects(self, stream: str, matching: str) -> list[str]:
        """Those that have a message. The server lists 100,000 at a time."""
        found: list[str] = []
        while True:
            info = await self.call(f"STREAM.INFO.{stream}", subjects_filter=matching, offset=len(found))
            require_leader(info)
            page = info["state"].get("subjects", {})
            found += page
            if not page or len(found) >= info["total"]:
                return found

    async def purge(self, stream: str, subject: str) -> None:
        await self.call(f"STREAM.PURGE.{stream}", filter=subject)
