"""OTLP over HTTP, with protobuf bodies."""

import msgspec

from evalsinks.delivery.sink import SinkError
from evalsinks.destinations.http_client import HttpClient
from evalsinks.destinations.network import NetworkErrorKind, retry_after
from evalsinks.destinations.otel.answers import TROUBLES, dropped_records, hint_for_status, tls_for
from evalsinks.destinations.otel.hints import OTelHint, failure
from evalsinks.destinations.otel.settings import Endpoint
from evalsinks.destinations.otel.wire import compress


class _JsonPartialSuccess(msgspec.Struct, rename="camel"):
    rejected_spans: int = 0
    rejected_log_records: int = 0
    rejected_data_points: int = 0


class _JsonResponse(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """Some backends answer in OTLP's JSON whatever they were sent."""

    partial_success: _JsonPartialSuccess | None = None


class HttpTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        headers = {**endpoint.headers, "content-type": "application/x-protobuf"}
        if endpoint.gzip:
            headers["content-encoding"] = "gzip"
        self._gzip = endpoint.gzip
        url = str(endpoint.address).removeprefix("otlp+")
        self._pool = HttpClient(url, tls_for(endpoint, "http/1.1"), headers, endpoint.timeout)

    def encode(self, request: bytes) -> bytes:
        return compress(request) if self._gzip else request

    async def send(self, body: bytes) -> int | SinkError:
        answer, is_otlp = await self._post(body)
        if isinstance(answer, SinkError) and answer.hint is OTelHint.INVALID and not is_otlp:
            # A TLS port, or a proxy that misses a header, answers 400 to anything. That is not the payload's fault.
            empty, _ = await self._post(self.encode(b""))
            if isinstance(empty, SinkError):
                return empty if empty.retryable else failure(OTelHint.BAD_REQUEST)
        return answer

    async def close(self) -> None:
        await self._pool.close()

    async def _post(self, body: bytes) -> tuple[int | SinkError, bool]:
        """The answer, and whether it was in OTLP's own format."""
        answer = await self._pool.send("POST", "", body)
        if isinstance(answer, NetworkErrorKind):
            return failure(TROUBLES[answer]), False
        content_type = answer.headers.get("content-type", "").lower()
        is_otlp = "protobuf" in content_type
        if not 200 <= answer.status < 300:
            return failure(hint_for_status(answer.status), retry_after=retry_after(answer.headers)), is_otlp
        dropped = _acknowledgement(content_type, answer.body)
        return failure(OTelHint.NOT_OTLP) if dropped is None else dropped, is_otlp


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
