"""Putting payloads into the queue: a message for each sink, shared by payloads that arrive together."""

import re
from collections.abc import Awaitable, Iterator, Sequence
from typing import TypeVar

from evalsinks import Payload
from evalsinks.runtime.batching import Batcher
from evalsinks.runtime.tasks import gather
from evalsinks_service.queues.base import QueueError
from evalsinks_service.queues.jetstream.api import Api
from evalsinks_service.queues.jetstream.layout import Layout
from evalsinks_service.queues.jetstream.parcels import Contents, Parcels

T = TypeVar("T")

_ID = re.compile(r"[0-9a-f]{32}(?:-[0-9a-f]{1,15})+")
_MOST_SHARING = 16
_SHARED_BYTES = 64 << 10
_LABEL_BYTES = 2048  # More than the description of any payload takes.


class Publisher:
    """A delivery's id is the payload's identity and the numbers of its messages, in the order of `keys`."""

    def __init__(self, api: Api, layout: Layout, parcels: Parcels, keys: Sequence[str]) -> None:
        self._api, self._layout, self._parcels, self._keys = api, layout, parcels, keys
        self._together = Batcher(self._publish_together)

    def sequences(self, id: str) -> dict[str, int]:
        """By sink. Empty unless the id is of this set of sinks."""
        numbers = [int(number, 16) for number in id.split("-")[1:]] if _ID.fullmatch(id) else []
        return dict(zip(self._keys, numbers, strict=True)) if len(numbers) == len(self._keys) else {}

    async def submit(self, payload: Payload, after: Sequence[str], *, is_unique: bool) -> str:
        """A message costs each node several synced writes, whatever its size, so small payloads share one.

        Not one that may be repeated, since the server tells repeats by whole messages, nor one whose order matters.
        """
        if is_unique and not (after or payload.streamed) and len(payload.body) <= _SHARED_BYTES:
            return await self._together.submit(payload)
        return (await self._publish([payload], list(filter(None, map(self.sequences, after)))))[0]

    async def _publish_together(self, payloads: list[Payload]) -> list[str | Exception]:
        shares, results = list(self._shares(payloads)), list[str | Exception]()
        for share, ids in zip(shares, await _each([self._publish(share) for share in shares]), strict=True):
            results += [ids] * len(share) if isinstance(ids, QueueError) else ids
        return results

    def _shares(self, payloads: list[Payload]) -> Iterator[list[Payload]]:
        step = max(1, min(_MOST_SHARING, self._api.max_data // _LABEL_BYTES))
        return (payloads[start : start + step] for start in range(0, len(payloads), step))

    async def _publish(self, payloads: Sequence[Payload], earlier: Sequence[dict[str, int]] = ()) -> list[str]:
        contents = await Contents.of(b"".join([payload.body for payload in payloads]), payloads)
        identities = [each.identity for each in contents.label.payloads]

        async def send(key: str) -> int:
            data = await self._parcels.pack(contents, key, [sequences[key] for sequences in earlier])
            # The server compares ids alone, so the id covers the content, its place and the sink. One with chunks of
            # its own is never a double: that would leave them without an owner.
            is_whole = len(payloads) == 1 and data.endswith(contents.compressed)
            subject = self._layout.queue.subject(key, len(payloads))
            return await self._api.publish(subject, data, f"{identities[0]}-{key}" if is_whole else None)

        numbers = ""
        for sequence in await _each([send(key) for key in self._keys]):
            if isinstance(sequence, QueueError):
                raise sequence
            numbers += f"-{sequence:x}"
        return [identity + numbers for identity in identities]


async def _each(calls: Sequence[Awaitable[T]]) -> list[T | QueueError]:
    """Each call's result or refusal. A refusal cancels no other call, which would strand the chunks it had stored."""

    async def result_of(call: Awaitable[T]) -> T | QueueError:
        try:
            return await call
        except QueueError as error:
            return error

    return [await result_of(calls[0])] if len(calls) == 1 else await gather(map(result_of, calls))
