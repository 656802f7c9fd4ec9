"""aiobotocore's connection pool, with its errors translated, safe to close at any time and to inherit by a fork."""

import os
import socket
import ssl
import sys
from contextlib import suppress
from typing import Any, Self
from weakref import WeakSet

import aiohttp
from aiobotocore.httpsession import AIOHTTPSession
from aiohttp.abc import AbstractStreamWriter
from botocore import exceptions
from botocore.awsrequest import AWSPreparedRequest

from evalsinks.delivery.locks import keep_for_ever
from evalsinks.delivery.sink import ErrorClass, SinkError, made_progress
from evalsinks.destinations.s3.hints import S3Hint
from evalsinks.destinations.s3.lookups import Place
from evalsinks.destinations.s3.replies import Reply

MAX_CONNECTIONS = 64
_CONNECT_SECONDS, _READ_SECONDS = 10, 60
_STALLED_MILLISECONDS = 60_000
_KEEP_ALIVE_SECONDS = 12  # AWS closes an idle connection after about 20.
_LARGE_BYTES = 64 * 1024
_CHUNK_BYTES = 256 * 1024

# The first match counts, among an error and its causes.
_FAILURES: list[tuple[type[BaseException], ErrorClass, S3Hint]] = [
    (exceptions.ProxyConnectionError, "unavailable", S3Hint.PROXY),
    (ssl.SSLCertVerificationError, "misconfigured", S3Hint.UNTRUSTED),
    (exceptions.SSLError, "misconfigured", S3Hint.NO_TLS),
    (TimeoutError, "timeout", S3Hint.TIMED_OUT),
    (aiohttp.ClientConnectorDNSError, "unavailable", S3Hint.NO_HOST),
    (aiohttp.ClientConnectorError, "unavailable", S3Hint.UNREACHABLE),
    (aiohttp.ClientResponseError, "misconfigured", S3Hint.NOT_S3),
]


class Transport:
    def __init__(self, place: Place) -> None:
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._asks_first = False
        self._session = AIOHTTPSession(
            verify=uses_tls(place) and (place.ca_bundle or True),  # Loading authorities is slow, so only if needed.
            proxies=place.proxies,
            timeout=(_CONNECT_SECONDS, _READ_SECONDS),
            max_pool_connections=MAX_CONNECTIONS,
            connector_args={"keepalive_timeout": _KEEP_ALIVE_SECONDS, "socket_factory": self._new_socket},
        )

    async def open(self) -> Self:
        await self._session.__aenter__()
        _open.add(self)
        return self

    async def close(self) -> None:
        # A graceful close waits to send what is buffered, which a hung server never lets it do.
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        await self._session.close()
        _open.discard(self)

    async def send(self, method: str, url: str, headers: dict[str, str], body: bytes) -> Reply:
        is_large = len(body) > _LARGE_BYTES
        headers["User-Agent"] = "evalsinks"
        if is_large and self._asks_first:
            headers["Expect"] = "100-continue"
        content = _SlicedBody(body) if len(body) > _CHUNK_BYTES else body or None
        try:
            response = await self._session.send(AWSPreparedRequest(method, url, headers, content, False))
            return Reply(method, response.status_code, response.headers, await response.content)
        except Exception as foreign:
            error = translated(foreign)
        # A server that refuses a large body unread may hang up before its answer is read. Asking first prevents
        # that, at a round trip for each write, so it starts only when it may have happened.
        self._asks_first |= is_large and error.hint is S3Hint.DISCONNECTED
        raise error

    def _new_socket(self, address: Any) -> socket.socket:
        self._sockets.add(made := socket.socket(*address[:3]))
        if sys.platform == "linux":
            with suppress(OSError):  # This frees an abandoned upload that a hung server never reads.
                made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_MILLISECONDS)
        return made


def uses_tls(place: Place) -> bool:
    return any(url.startswith("https:") for url in [place.url, place.proxies.get("http", "")])


def translated(foreign: BaseException) -> SinkError:
    chain: list[BaseException] = []
    link: BaseException | None = foreign
    while link and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    for family, kind, hint in _FAILURES:
        if any(isinstance(link, family) for link in chain):
            return SinkError(kind, hint)
    return SinkError("unavailable", S3Hint.DISCONNECTED)


class _SlicedBody(aiohttp.Payload):
    """Sent in slices, with no copy and no thread."""

    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        self._size = len(body)

    async def write(self, writer: AbstractStreamWriter) -> None:
        view = memoryview(self._value)
        for start in range(0, len(view), _CHUNK_BYTES):
            await writer.write(view[start : start + _CHUNK_BYTES])
            made_progress()

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)


def _abandon_inherited() -> None:
    """A child must never finalise its parent's pools, even at exit: that would edit the poll set that they share."""
    for transport in _open:
        keep_for_ever(transport)
    _open.clear()


_open: WeakSet[Transport] = WeakSet()
os.register_at_fork(after_in_child=_abandon_inherited)
