"""The client's HTTP session: aiobotocore's, with upload progress, a close that never waits, and safety in a fork."""

import ssl
from copy import copy
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import aiohttp
from aiobotocore.httpsession import AIOHTTPSession
from botocore.httpsession import create_urllib3_context, get_cert_path

from evalsinks.destinations.http_client import HTTP_ERROR_KINDS, Sockets, sliced
from evalsinks.destinations.network import NetworkErrorKind, error_kind_of
from evalsinks.runtime.forks import abandon_in_children

MAX_CONNECTIONS = 64
_CONNECT_SECONDS, _READ_SECONDS = 10, 60
_KEEP_ALIVE_SECONDS = 12  # AWS closes an idle connection after about 20.
_LARGE_BYTES = 64 * 1024


class CaBundleError(Exception):
    """The CA bundle cannot be read."""


class S3HttpSession(AIOHTTPSession):  # type: ignore[misc]
    """Making one reads the CA bundle, which blocks. `verify` is false where nothing uses TLS."""

    def __init__(self, *, verify: str | bool, **options: Any) -> None:
        super().__init__(verify=verify, **options)
        self._tls = _tls_context(verify) if verify else True
        self._sockets = Sockets()
        self._sends_expect = False
        abandon_in_children(self)

    async def send(self, request: Any) -> Any:
        request, body = copy(request), request.body or b""  # After a redirect, botocore uses the original again.
        request.body, is_large = sliced(body), len(body) > _LARGE_BYTES
        if is_large and self._sends_expect:
            request.headers["Expect"] = "100-continue"
        try:
            return await super().send(request)
        except Exception as error:
            # A server that refuses a large body unread may hang up before its response is read. `Expect` prevents
            # that, at a round trip for each write, so it starts only when that may have happened.
            self._sends_expect |= is_large and error_kind_of(error, HTTP_ERROR_KINDS) is NetworkErrorKind.DISCONNECTED
            raise

    async def close(self) -> None:
        self._sockets.shut_down()
        await self._pool.close()

    async def _get_session(self, proxy_url: str | None) -> Any:
        """aiobotocore 2.25's own takes no socket factory, verifies no TLS through a proxy, and follows redirects."""
        return SimpleNamespace(request=partial(self._pool.request, allow_redirects=False))

    @cached_property
    def _pool(self) -> aiohttp.ClientSession:
        """Made late, since it belongs to the loop that uses it."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=MAX_CONNECTIONS,
                ssl=self._tls,
                keepalive_timeout=_KEEP_ALIVE_SECONDS,
                socket_factory=self._sockets.new,
            ),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_READ_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Content-Type"],
            auto_decompress=False,
        )


def _tls_context(verify: str | bool) -> ssl.SSLContext:
    context: ssl.SSLContext = create_urllib3_context()
    context.check_hostname = True
    try:
        context.load_verify_locations(get_cert_path(verify))
    except OSError:
        raise CaBundleError from None
    return context
