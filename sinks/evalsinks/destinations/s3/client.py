"""Signed requests to one bucket.

This joins botocore's parts (credential chain, endpoint rules) to aiobotocore's pool. A full client would
repeat the rules, the model's checks and some sixty hooks for every write, and would read files on the event loop.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Generic, Self, TypeVar

from evalsinks.delivery.sink import SinkError
from evalsinks.destinations.network import tls_context
from evalsinks.destinations.s3 import lookups, quiet, signing
from evalsinks.destinations.s3.hints import S3Hint
from evalsinks.destinations.s3.lookups import Keys, Place
from evalsinks.destinations.s3.replies import Reply
from evalsinks.destinations.s3.settings import S3Settings
from evalsinks.destinations.s3.transport import Transport, uses_tls
from evalsinks.redaction.payload import digest_of
from evalsinks.runtime.executor import DaemonExecutor as Threads
from evalsinks.runtime.forks import fork_gate

T = TypeVar("T")

_NO_BODY = digest_of(b"")


class S3Client:
    def __init__(self, settings: S3Settings, threads: Threads, place: Place, keys: Keys, transport: Transport) -> None:
        self.settings, self.threads, self.place = settings, threads, place
        self._keys: Keys | None = keys
        self._transport = transport
        self._finding_keys: _Shared[Keys] = _Shared()
        self._finding_place: _Shared[Place] = _Shared()

    @classmethod
    async def open(cls, settings: S3Settings, threads: Threads) -> Self:
        place = await threads.run(fork_gate(lookups.find_place), settings, settings.region)
        if place.ca_bundle and uses_tls(place) and not await threads.run(tls_context, place.ca_bundle):
            raise SinkError("misconfigured", S3Hint.BAD_CA_BUNDLE)
        keys = await threads.run(lookups.find_keys, settings.profile, None)
        return cls(settings, threads, place, keys, await Transport(place).open())

    async def close(self) -> None:
        await self._transport.close()

    async def request(
        self, method: str, target: str, headers: Mapping[str, str] = {}, body: bytes = b"", digest: str = _NO_BODY
    ) -> Reply:
        """Any answer is returned. `target` is an escaped path or query under the bucket; `digest` is the body's."""
        place = self.place
        reply = await self._send(place, method, target, headers, body, digest)
        if (region := reply.better_region) and region != place.region and not self.settings.region:
            if self.place is place:
                self.place = await self._finding_place(
                    lambda: self.threads.run(lookups.find_place, self.settings, region)
                )
            reply = await self._send(self.place, method, target, headers, body, digest)
        return reply

    async def _send(
        self, place: Place, method: str, target: str, headers: Mapping[str, str], body: bytes, digest: str
    ) -> Reply:
        keys = await self._current_keys()
        url = place.url + target
        sent = signing.signed(place, keys, method, url, headers, digest)
        with quiet.our_call():
            reply = await self._transport.send(method, url, sent, body)
        if reply.status != 200 and reply.meaning[0] == "credentials":
            self.forget(keys)
        return reply

    def forget(self, keys: Keys | None = None) -> None:
        """Have the next request look the credentials up afresh, unless the refused ones are already replaced."""
        if keys is None or keys is self._keys:
            self._keys = None

    async def _current_keys(self) -> Keys:
        keys = self._keys
        if keys is None or keys.are_due:
            source = keys.source if keys else None
            try:
                keys = self._keys = await self._finding_keys(
                    lambda: self.threads.run(lookups.find_keys, self.settings.profile, source)
                )
            except Exception:
                self._keys = None
                raise
        return keys


class _Shared(Generic[T]):
    """One look-up at a time. Callers share its result, and it outlives any that is cancelled."""

    def __init__(self) -> None:
        self._future: asyncio.Future[T] | None = None

    def __call__(self, start: Callable[[], asyncio.Future[T]]) -> Awaitable[T]:
        if self._future is None or self._future.done():
            self._future = start()
            self._future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return self._result(self._future)

    async def _result(self, future: asyncio.Future[T]) -> T:
        await asyncio.wait([future])
        return future.result()
