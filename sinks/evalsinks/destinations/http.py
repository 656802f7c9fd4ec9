"""The sink for an evalsinks service."""

import gzip
import io
import os
import ssl
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Self
from urllib.parse import quote, urlencode

import msgspec

from evalsinks.delivery.sink import ErrorClass, Hint, SinkError
from evalsinks.delivery.threads import Threads
from evalsinks.destinations.urls import split_url
from evalsinks.redaction.payload import Payload, require_payload
from evalsinks.redaction.scrubbing import remember_secret
from evalsinks.state import SettingsError, StrPath, absolute

if TYPE_CHECKING:
    import aiohttp

TOKEN_VARIABLE = "EVALSINKS_TOKEN"
STAMP_HEADER = "Evalsinks-Stamp"
STREAMED_HEADER = "Evalsinks-Streamed"
REQUEST_KEY_HEADER = "Idempotency-Key"
JSON = "application/json"
BATCH_TYPE = "application/vnd.evalsinks.samples+jsonl"
EVENTS_TYPE = "application/jsonl"

_COMPRESSED_FROM = 32 << 10
_MAX_ANSWER_BYTES = 64 << 10


class HttpHint(Hint):
    UNREACHABLE = "The service cannot be reached. Check that it is running, and the URL's host and port."
    TLS = "The TLS handshake failed. Check that the port speaks TLS, and name a private authority with ?certificate=."
    CERTIFICATE_FILE = "The file that ?certificate= names cannot be read as PEM."
    NO_TOKEN = f"There is no token. Set {TOKEN_VARIABLE} to one of the service's."
    WRONG_TOKEN = f"The service does not know the token. Check {TOKEN_VARIABLE}."
    WRONG_ROLE = "The token lacks the writer role. Give it that role in the service's settings."
    NOT_THE_SERVICE = "The answer is not an evalsinks service's. Check the URL, and any proxy's redirects and limits."
    BUSY = "The service is at one of its limits, or its queue is full. It has asked for a pause."
    FAILED = "The service, or a proxy before it, failed. See the service's log."
    TOO_SLOW = "The service gave up waiting for the body. Check the network between."
    CLOCK = "This machine's clock is more than five minutes ahead of the service's. Set it right."
    INVALID = "The service refused the payload. Its redaction rules may mask the run's id, or its release be older."
    TOO_LARGE = "The payload is past the service's limits. Raise them under [service.limits]."
    NO_DASHBOARDS = (
        "The service takes no dashboards, which it cannot check for secrets. Send them to a folder or bucket."
    )


_REFUSALS: dict[int, tuple[ErrorClass, HttpHint]] = {
    **dict.fromkeys([400, 422], ("rejected", HttpHint.INVALID)),
    401: ("credentials", HttpHint.WRONG_TOKEN),
    403: ("permission", HttpHint.WRONG_ROLE),
    408: ("timeout", HttpHint.TOO_SLOW),
    409: ("misconfigured", HttpHint.CLOCK),
    413: ("rejected", HttpHint.TOO_LARGE),
    **dict.fromkeys([429, 503], ("throttled", HttpHint.BUSY)),
}


class _Answer(msgspec.Struct):
    id: str = ""
    roles: list[str] | None = None


class _Request(NamedTuple):
    path: str
    headers: dict[str, str]


def _request_for(payload: Payload) -> _Request:
    headers = {"Content-Type": JSON, STAMP_HEADER: str(payload.stamp)}
    if payload.kind == "report":
        streamed = {STREAMED_HEADER: "part" if "/" in payload.key else "report"} if payload.streamed else {}
        return _Request("/v1/reports", headers | streamed)
    if payload.kind == "events":
        return _Request("/v1/events", headers | {"Content-Type": EVENTS_TYPE, REQUEST_KEY_HEADER: payload.key})
    run = f"/v1/runs/{quote(payload.key.split('/')[1], safe='')}"
    if payload.kind == "samples":
        return _Request(f"{run}/samples", headers | {"Content-Type": BATCH_TYPE})
    return _Request(f"{run}/status", headers)


class HttpSink:
    """Hands payloads to `evalsinks serve`, and returns once the service has made them durable.

    `token` defaults to `EVALSINKS_TOKEN`. `certificate` is a PEM file of authorities to trust in place of the system's.
    """

    def __init__(
        self, url: str, *, name: str | None = None, token: str | None = None, certificate: StrPath | None = None
    ) -> None:
        parts, options = split_url(url, ["name", "certificate"])
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise SettingsError("a service's URL is written as https://host:port")
        self._token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise SettingsError(f"the service's token ({TOKEN_VARIABLE}) must be printable ASCII")
        remember_secret(self._token)
        given = certificate or options.get("certificate")
        self._certificate = absolute(given) if given else None
        self._parts, self._base = parts, f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"
        self.name = name or options.get("name") or self._base
        self.url = self._base + (f"?{urlencode({'certificate': self._certificate})}" if given else "")
        self._threads = Threads(2)
        self._session: aiohttp.ClientSession | None = None

    @classmethod
    def from_url(cls, url: str) -> Self:
        return cls(url)

    async def __aenter__(self) -> Self:
        tls, proxy = await self._threads.run(self._prepare)
        import aiohttp

        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls or True),  # The lane limits the writes, and their time.
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "evalsinks", "Authorization": f"Bearer {self._token}"},
            proxy=proxy,
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._session:
            session, self._session = self._session, None
            await session.close()

    def _prepare(self) -> tuple[ssl.SSLContext | None, str | None]:
        """Imports, and reads the certificates and the proxy settings."""
        import urllib.request

        import aiohttp  # noqa: F401

        scheme, host = self._parts.scheme, self._parts.netloc
        proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
        try:
            tls = ssl.create_default_context(cafile=self._certificate) if scheme == "https" else None
        except OSError:
            pass
        else:
            return tls, proxy if not proxy or "://" in proxy else f"http://{proxy}"
        raise SinkError("misconfigured", HttpHint.CERTIFICATE_FILE)

    async def write(self, payload: Payload) -> None:
        require_payload(payload)
        if payload.kind == "dashboard":
            raise SinkError("rejected", HttpHint.NO_DASHBOARDS)
        path, headers = _request_for(payload)
        body: bytes | io.BytesIO = payload.body
        if len(payload.body) >= _COMPRESSED_FROM:
            body = io.BytesIO(await self._threads.run(gzip.compress, payload.body, 1))
            headers["Content-Encoding"] = "gzip"
        if not (await self._call("POST", path, 202, headers, body)).id:
            raise SinkError("misconfigured", HttpHint.NOT_THE_SERVICE)

    async def check(self) -> None:
        roles = (await self._call("GET", "/v1/token", 200, {}, None)).roles
        if roles is None:
            raise SinkError("misconfigured", HttpHint.NOT_THE_SERVICE)
        if not {"writer", "admin"} & set(roles):
            raise SinkError("permission", HttpHint.WRONG_ROLE)

    async def _call(self, method: str, path: str, expected: int, headers: Mapping[str, str], body: object) -> _Answer:
        if self._session is None:
            raise RuntimeError("open the sink first, with `async with`")
        if not self._token:
            raise SinkError("credentials", HttpHint.NO_TOKEN)
        import aiohttp

        try:
            # A redirect would take the token elsewhere.
            call = self._session.request(method, self._base + path, headers=headers, data=body, allow_redirects=False)
            async with call as response:
                content = b""
                while len(content) < _MAX_ANSWER_BYTES and (chunk := await response.content.readany()):
                    content += chunk
            if response.status == expected:
                return msgspec.json.decode(content, type=_Answer)
            error = _refusal(response.status, response.content_type, response.headers.get("Retry-After", ""))
        except ssl.SSLError:
            error = SinkError("misconfigured", HttpHint.TLS)
        except (aiohttp.ClientResponseError, aiohttp.http.HttpProcessingError, msgspec.DecodeError, ValueError):
            error = SinkError("misconfigured", HttpHint.NOT_THE_SERVICE)
        except (aiohttp.ClientError, OSError):
            error = SinkError("unavailable", HttpHint.UNREACHABLE)
        raise error


def _refusal(status: int, content_type: str, retry_after: str) -> SinkError:
    """Only the service itself can reject a payload. Whatever a proxy says is tried again."""
    pause = float(retry_after) if retry_after.isdecimal() else None
    if status in _REFUSALS and (content_type == "application/problem+json" or status == 429):
        return SinkError(*_REFUSALS[status], retry_after=pause)
    if status >= 500:
        return SinkError("unavailable", HttpHint.FAILED, retry_after=pause)
    return SinkError("misconfigured", HttpHint.NOT_THE_SERVICE)
