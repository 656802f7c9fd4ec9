"""OTLP over gRPC: one unary call for each request."""

import asyncio
import base64
import re
import struct
import zlib
from contextlib import suppress
from urllib.parse import unquote_to_bytes, urlsplit

import anyio
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from evalsinks.delivery.sink import SinkError
from evalsinks.destinations.network import MAX_RESPONSE_BYTES, STANDARD_ERROR_KINDS, NetworkErrorKind, error_kind_of
from evalsinks.destinations.otel.answers import TROUBLES, dropped_records, hint_for_status, tls_for
from evalsinks.destinations.otel.hints import OTelHint, failure
from evalsinks.destinations.otel.http2 import Connection, NotHttp2Error, Reply
from evalsinks.destinations.otel.settings import Endpoint
from evalsinks.destinations.otel.wire import compress

_SERVICES = {"traces": "trace.v1.TraceService", "logs": "logs.v1.LogsService", "metrics": "metrics.v1.MetricsService"}
_PREFIX = struct.Struct(">?I")  # Whether a message is compressed, and its length.

_CODES = {
    b"1": OTelHint.DISCONNECTED,  # CANCELLED
    b"3": OTelHint.INVALID,  # INVALID_ARGUMENT
    b"4": OTelHint.TIMED_OUT,  # DEADLINE_EXCEEDED
    b"5": OTelHint.BAD_REQUEST,  # NOT_FOUND: a tenant or project, since a missing service is UNIMPLEMENTED
    b"7": OTelHint.FORBIDDEN,  # PERMISSION_DENIED
    b"8": OTelHint.THROTTLED,  # RESOURCE_EXHAUSTED
    b"9": OTelHint.BAD_REQUEST,  # FAILED_PRECONDITION
    b"12": OTelHint.NO_GRPC_SERVICE,  # UNIMPLEMENTED
    b"14": OTelHint.NOT_READY,  # UNAVAILABLE
    b"16": OTelHint.UNAUTHENTICATED,  # UNAUTHENTICATED
}
_WITHOUT_GRPC_STATUS = {
    **dict.fromkeys([OTelHint.INVALID, OTelHint.BAD_ENCODING, OTelHint.NOT_HTTP], OTelHint.NOT_GRPC),
    OTelHint.NOT_IMPLEMENTED: OTelHint.NO_GRPC_SERVICE,
}
# gRPC has no codes of their own for these two, so the servers' wording tells them apart.
_TOO_LARGE = re.compile(rb"larger than max|too large|exceeds maximum size", re.IGNORECASE)
_BAD_ENCODING = re.compile(rb"compress|encoding", re.IGNORECASE)

_TROUBLES = {
    **STANDARD_ERROR_KINDS,
    ConnectionRefusedError: NetworkErrorKind.UNREACHABLE,
    ConnectionError: NetworkErrorKind.DISCONNECTED,
}


class GrpcTransport:
    """Keeps a connection for each request under way, so that a stuck one holds up no other."""

    def __init__(self, endpoint: Endpoint) -> None:
        address = endpoint.address
        self._place = urlsplit(str(address))
        self._gzip, self._timeout = endpoint.gzip, endpoint.timeout
        self._tls = tls_for(endpoint, "h2")
        headers = {
            ":method": "POST",
            ":scheme": "https" if address.is_secure else "http",
            ":path": f"/opentelemetry.proto.collector.{_SERVICES[endpoint.signal]}/Export",
            ":authority": address.host,
            "user-agent": "evalsinks",
            **endpoint.headers,
            "te": "trailers",
            "content-type": "application/grpc",
            **({"grpc-encoding": "gzip"} if endpoint.gzip else {}),
        }
        self._headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()

    def encode(self, request: bytes) -> bytes:
        message = compress(request) if self._gzip else request
        return _PREFIX.pack(self._gzip, len(message)) + message

    async def send(self, body: bytes) -> int | SinkError:
        connection = None
        try:
            with anyio.fail_after(self._timeout):
                connection = self._reuse() or await self._connect()
                return _answer(await self._call(connection, body))
        except NotHttp2Error:
            return failure(OTelHint.NOT_GRPC)
        except (OSError, UnicodeError) as error:
            otherwise = NetworkErrorKind.DISCONNECTED if connection else NetworkErrorKind.UNREACHABLE
            return failure(TROUBLES[error_kind_of(error, _TROUBLES, otherwise)])

    async def close(self) -> None:
        connections, self._idle = [*self._idle, *self._busy], []
        for connection in connections:
            connection.abort()
        for connection in connections:
            await connection.closed.wait()

    def _reuse(self) -> Connection | None:
        while self._idle:
            if (connection := self._idle.pop()).is_usable:
                return connection
        return None

    async def _connect(self) -> Connection:
        host, port = self._place.hostname or "", self._place.port or 0
        return (await asyncio.get_running_loop().create_connection(Connection, host, port, ssl=self._tls))[1]

    async def _call(self, connection: Connection, body: bytes) -> Reply:
        self._busy.add(connection)
        reply = None
        try:
            reply = await connection.exchange(self._headers, body)
        finally:
            self._busy.discard(connection)
            if reply and connection.is_usable:
                self._idle.append(connection)
            else:
                connection.abort()
        return reply


def _answer(reply: Reply) -> int | SinkError:
    code = reply.headers.get(b"grpc-status")
    if code is None:  # From a proxy, or a server of something else.
        status = reply.headers.get(b":status", b"")
        hint = hint_for_status(int(status)) if re.fullmatch(rb"[345]\d\d", status) else OTelHint.NOT_GRPC
        return failure(_WITHOUT_GRPC_STATUS.get(hint, hint))
    if code == b"0":
        dropped = _acknowledgement(reply.body)
        return failure(OTelHint.NOT_OTLP) if dropped is None else dropped
    wait = _retry_delay(reply.headers.get(b"grpc-status-details-bin", b""))
    text = unquote_to_bytes(reply.headers.get(b"grpc-message", b""))
    if code in (b"8", b"11") and wait is None and _TOO_LARGE.search(text):
        return failure(OTelHint.TOO_LARGE)
    if code == b"12" and _BAD_ENCODING.search(text):
        return failure(OTelHint.BAD_ENCODING)
    return failure(_CODES.get(code, OTelHint.SERVER_FAILED), retry_after=wait)


def _acknowledgement(body: bytes) -> int | None:
    message = body[_PREFIX.size :]
    if body.startswith(_PREFIX.pack(True, len(message))):  # Go's servers answer in the request's encoding.
        with suppress(zlib.error):
            return dropped_records(zlib.decompressobj(wbits=31).decompress(message, MAX_RESPONSE_BYTES))
    return dropped_records(message) if body.startswith(_PREFIX.pack(False, len(message))) else None


def _retry_delay(details: bytes) -> float | None:
    with suppress(ValueError, DecodeError):
        for detail in Status.FromString(base64.b64decode(details + b"==")).details:
            if detail.Unpack(info := RetryInfo()):
                return max(0.0, float(info.retry_delay.seconds + info.retry_delay.nanos / 1e9))
    return None
