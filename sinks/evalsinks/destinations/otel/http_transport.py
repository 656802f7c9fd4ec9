"""OTLP over HTTP, with protobuf bodies."""

import msgspec

from evalsinks.destinations.http_client import HttpClient
from evalsinks.destinations.network import NetworkErrorKind, retry_after
from evalsinks.destinations.otel.config import SignalEndpoint
from evalsinks.destinations.otel.hints import ExportResult, OTelHint
from evalsinks.destinations.otel.transport import NETWORK_HINTS, hint_for_status, parse_response, tls_for
from evalsinks.destinations.otel.wire import compress


class _JsonPartialSuccess(msgspec.Struct, rename="camel"):
    rejected_spans: int = 0
    rejected_log_records: int = 0
    rejected_data_points: int = 0


class _JsonResponse(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """A response in OTLP/JSON, which some backends give even to a protobuf request."""

    partial_success: _JsonPartialSuccess | None = None


class HttpTransport:
    def __init__(self, endpoint: SignalEndpoint) -> None:
        headers = {**endpoint.headers, "content-type": "application/x-protobuf"}
        if endpoint.gzip:
            headers["content-encoding"] = "gzip"
        self._gzip = endpoint.gzip
        url = str(endpoint.address).removeprefix("otlp+")
        self._client = HttpClient(url, tls_for(endpoint, "http/1.1"), headers, endpoint.timeout)

    def encode(self, request: bytes) -> bytes:
        return compress(request) if self._gzip else request

    async def send(self, body: bytes) -> ExportResult:
        result, is_otlp = await self._post(body)
        if result.error is OTelHint.INVALID and not is_otlp:
            # A TLS port, or a proxy that misses a header, answers 400 to anything. That is not the payload's fault.
            empty, _ = await self._post(self.encode(b""))
            if empty.error:
                return empty if empty.is_retryable else ExportResult(OTelHint.BAD_REQUEST)
        return result

    async def close(self) -> None:
        await self._client.close()

    async def _post(self, body: bytes) -> tuple[ExportResult, bool]:
        """The result, and whether the response was in OTLP's own format."""
        response = await self._client.send("POST", "", body)
        if isinstance(response, NetworkErrorKind):
            return ExportResult(NETWORK_HINTS[response]), False
        content_type = response.headers.get("content-type", "").lower()
        if 200 <= response.status < 300:
            return _acknowledgement(content_type, response.body), "protobuf" in content_type
        return ExportResult(hint_for_status(response.status), retry_after(response.headers)), "protobuf" in content_type


def _acknowledgement(content_type: str, content: bytes) -> ExportResult:
    if "html" in content_type or "grpc" in content_type:
        return ExportResult(OTelHint.NOT_OTLP)
    if not content or "protobuf" in content_type:
        return parse_response(content)
    try:
        partial = msgspec.json.decode(content, type=_JsonResponse, strict=False).partial_success
    except (ValueError, RecursionError, msgspec.DecodeError):
        return ExportResult(OTelHint.NOT_OTLP)
    return ExportResult(dropped=max(0, *msgspec.structs.astuple(partial)) if partial else 0)
