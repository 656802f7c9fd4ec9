"""aiobotocore's connection pool, with its errors translated, safe to close at any time and to inherit by a fork."""

from typing import Self

from aiobotocore.httpsession import AIOHTTPSession
from botocore.awsrequest import AWSPreparedRequest

from evalsinks.delivery.sink import ErrorClass, SinkError
from evalsinks.destinations.http_client import HTTP_ERROR_KINDS, Sockets, sliced
from evalsinks.destinations.network import NetworkErrorKind, error_kind_of
from evalsinks.destinations.s3.hints import S3Hint
from evalsinks.destinations.s3.lookups import Place
from evalsinks.destinations.s3.replies import Reply
from evalsinks.runtime.forks import abandon_in_children

MAX_CONNECTIONS = 64
_CONNECT_SECONDS, _READ_SECONDS = 10, 60
_KEEP_ALIVE_SECONDS = 12  # AWS closes an idle connection after about 20.
_LARGE_BYTES = 64 * 1024

_MEANINGS: dict[NetworkErrorKind, tuple[ErrorClass, S3Hint]] = {
    NetworkErrorKind.PROXY: ("unavailable", S3Hint.PROXY),
    NetworkErrorKind.UNTRUSTED: ("misconfigured", S3Hint.UNTRUSTED),
    NetworkErrorKind.NO_TLS: ("misconfigured", S3Hint.NO_TLS),
    NetworkErrorKind.TIMED_OUT: ("timeout", S3Hint.TIMED_OUT),
    NetworkErrorKind.NO_HOST: ("unavailable", S3Hint.NO_HOST),
    NetworkErrorKind.UNREACHABLE: ("unavailable", S3Hint.UNREACHABLE),
    NetworkErrorKind.OTHER_PROTOCOL: ("misconfigured", S3Hint.NOT_S3),
    NetworkErrorKind.DISCONNECTED: ("unavailable", S3Hint.DISCONNECTED),
}


class Transport:
    def __init__(self, place: Place) -> None:
        self._sockets = Sockets()
        self._asks_first = False
        self._session = AIOHTTPSession(
            verify=uses_tls(place) and (place.ca_bundle or True),  # Loading authorities is slow, so only if needed.
            proxies=place.proxies,
            timeout=(_CONNECT_SECONDS, _READ_SECONDS),
            max_pool_connections=MAX_CONNECTIONS,
            connector_args={"keepalive_timeout": _KEEP_ALIVE_SECONDS, "socket_factory": self._sockets.new},
        )
        abandon_in_children(self)

    async def open(self) -> Self:
        await self._session.__aenter__()
        return self

    async def close(self) -> None:
        self._sockets.shut_down()
        await self._session.close()

    async def send(self, method: str, url: str, headers: dict[str, str], body: bytes) -> Reply:
        is_large = len(body) > _LARGE_BYTES
        headers["user-agent"] = "evalsinks"
        if is_large and self._asks_first:
            headers["expect"] = "100-continue"
        try:
            response = await self._session.send(AWSPreparedRequest(method, url, headers, sliced(body), False))
            return Reply(method, response.status_code, response.headers, await response.content)
        except Exception as foreign:
            trouble = error_kind_of(foreign, HTTP_ERROR_KINDS)
        # A server that refuses a large body unread may hang up before its answer is read. Asking first prevents
        # that, at a round trip for each write, so it starts only when it may have happened.
        self._asks_first |= is_large and trouble is NetworkErrorKind.DISCONNECTED
        raise SinkError(*_MEANINGS[trouble])


def uses_tls(place: Place) -> bool:
    return any(url.startswith("https:") for url in [place.url, place.proxies.get("http", "")])
