"""OTLP over HTTP, with protobuf bodies."""

import io
import ssl
import time
import urllib.request
from email.utils import mktime_tz, parsedate_tz

import aiohttp
import msgspec

from evalsinks.delivery.sink import SinkError
from evalsinks.destinations.otel import tls
from evalsinks.destinations.otel.answers import MAX_ANSWER_BYTES, dropped_records, hint_for_status
from evalsinks.destinations.otel.hints import OTelHint, failure
from evalsinks.destinations.otel.settings import Endpoint
from evalsinks.destinations.otel.wire import compress

_PROTOBUF = "application/x-protobuf"
_MAX_PLAIN_BYTES = 1 << 20  # aiohttp warns of a longer `bytes`.

# The first that fits applies.
_ERRORS: dict[type[Exception], OTelHint] = {
    TimeoutError: OTelHint.TIMED_OUT,
    ssl.SSLCertVerificationError: OTelHint.BAD_CERTIFICATE,
    ssl.SSLError: OTelHint.TLS_FAILED,
    aiohttp.ClientProxyConnectionError: OTelHint.PROXY_REFUSED,
    aiohttp.ClientHttpProxyError: OTelHint.PROXY_REFUSED,
    aiohttp.ClientConnectorDNSError: OTelHint.UNKNOWN_HOST,
    aiohttp.ClientConnectorError: OTelHint.UNREACHABLE,
    aiohttp.ClientResponseError: OTelHint.NOT_HTTP,  # The answer could not be parsed.
    aiohttp.http.HttpProcessingError: OTelHint.NOT_HTTP,
    aiohttp.InvalidURL: OTelHint.UNKNOWN_HOST,
    UnicodeError: OTelHint.UNKNOWN_HOST,
    aiohttp.ClientError: OTelHint.DISCONNECTED,
    OSError: OTelHint.DISCONNECTED,
}


class _JsonPartialSuccess(msgspec.Struct, rename="camel"):
    rejected_spans: int = 0
    rejected_log_records: int = 0
    rejected_data_points: int = 0


class _JsonResponse(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """Some backends answer in OTLP's JSON whatever they were sent."""

    partial_success: _JsonPartialSuccess | None = None


class HttpTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        address = endpoint.address
        scheme = address.scheme.removeprefix("otlp+")
        self._url = f"{scheme}://{address.host}{address.path}"
        self._gzip, self._timeout = endpoint.gzip, endpoint.timeout
        self._headers = {"user-agent": "evalsinks", **endpoint.headers, "content-type": _PROTOBUF}
        if endpoint.gzip:
            self._headers["content-encoding"] = "gzip"
        self._tls = tls.context_for(endpoint.tls, "http/1.1") if address.is_secure else True
        # Found once: aiohttp's `trust_env` looks for each request, on a thread, and also sends .netrc's passwords.
        proxy = None if urllib.request.proxy_bypass(address.host) else urllib.request.getproxies().get(scheme)
        self._proxy = proxy if not proxy or "://" in proxy else f"http://{proxy}"
        self._session: aiohttp.ClientSession | None = None

    def encode(self, request: bytes) -> bytes:
        return compress(request) if self._gzip else request

    async def send(self, body: bytes) -> int | SinkError:
        try:
            answer, is_otlp = await self._post(body)
            if isinstance(answer, SinkError) and answer.hint is OTelHint.INVALID and not is_otlp:
                # A TLS port, or a proxy that misses a header, answers 400 to anything. That is not the payload's fault.
                empty, _ = await self._post(self.encode(b""))
                if isinstance(empty, SinkError):
                    return empty if empty.retryable else failure(OTelHint.BAD_REQUEST)
        except tuple(_ERRORS) as error:
            return failure(hint_for(error))
        return answer

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _post(self, body: bytes) -> tuple[int | SinkError, bool]:
        """The answer, and whether it was in OTLP's own format."""
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls),  # The lane limits the writes under way.
            timeout=aiohttp.ClientTimeout(total=self._timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        data = body if len(body) <= _MAX_PLAIN_BYTES else io.BytesIO(body)
        async with self._session.post(
            self._url, data=data, headers=self._headers, proxy=self._proxy, allow_redirects=False
        ) as response:
            content = b""
            while len(content) < MAX_ANSWER_BYTES and (chunk := await response.content.readany()):
                content += chunk
        is_otlp = "protobuf" in response.headers.get("content-type", "")
        if not 200 <= response.status < 300:
            hint = hint_for_status(response.status)
            return failure(hint, retry_after=_seconds(response.headers.get("retry-after", ""))), is_otlp
        dropped = _acknowledgement(response.headers.get("content-type", "").lower(), content)
        return failure(OTelHint.NOT_OTLP) if dropped is None else dropped, is_otlp


def hint_for(error: BaseException) -> OTelHint:
    if isinstance(error, aiohttp.ClientOSError) and isinstance(error.__cause__, ssl.SSLError):
        error = error.__cause__  # TLS 1.3 refuses a client's certificate after the handshake.
    return next(hint for kind, hint in _ERRORS.items() if isinstance(error, kind))


def _acknowledgement(content_type: str, content: bytes) -> int | None:
    """How many records were dropped, or None if this is no OTLP response."""
    if "html" in content_type or "grpc" in content_type:
        return None
    if not content or "protobuf" in content_type:
        return dropped_records(content)
    try:
        partial = msgspec.json.decode(content, type=_JsonResponse, strict=False).partial_success
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    return max(0, *msgspec.structs.astuple(partial)) if partial else 0


def _seconds(retry_after: str) -> float | None:
    try:
        date = parsedate_tz(retry_after)
        return max(0.0, mktime_tz(date) - time.time() if date else float(int(retry_after)))
    except (ValueError, OverflowError):
        return None
