"""One signal's way to the destination: requests capped in bytes, sent in order and halved when too large."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, ParamSpec, Protocol, TypeVar

from evalsinks.delivery.sink import SinkError
from evalsinks.destinations.otel.hints import NO_SUCH_SIGNAL, OTelHint, failure
from evalsinks.destinations.otel.progress import SignalProgress
from evalsinks.destinations.otel.settings import Endpoint
from evalsinks.destinations.otel.wire import Envelope, Records, Request
from evalsinks.runtime.batching import Batcher
from evalsinks.runtime.threads import Threads

P = ParamSpec("P")
T = TypeVar("T")

MAX_REQUEST_BYTES = 1_000_000  # Under nginx's default limit, and a quarter of gRPC's.
_FITS_A_SOCKET = 64 << 10


class Transport(Protocol):
    def encode(self, request: bytes) -> bytes:
        """The bytes to send. It may run on any thread."""

    async def send(self, body: bytes) -> int | SinkError:
        """Send one request. Returns how many records the destination dropped from it, or why it failed."""

    async def close(self) -> None: ...


class _Share(NamedTuple):
    """The request that carried a small payload."""

    request: Request
    answer: int | SinkError


async def compute(threads: Threads | None, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Small work is given no threads: the hop would cost more than the work."""
    return await threads.run(function, *args, **kwargs) if threads else function(*args, **kwargs)


class Channel:
    def __init__(self, endpoint: Endpoint, transport: Transport, resource: bytes) -> None:
        self._transport = transport
        self.envelope = Envelope(resource)
        self._max_bytes = MAX_REQUEST_BYTES
        self._must_exist = endpoint.is_own
        self._is_closed = False
        self._batcher = Batcher(self._send_together, abandonable=True)
        self._shares = True

    async def close(self) -> None:
        self._is_closed = True
        await self._transport.close()
        await self._batcher.idle()

    def is_absent(self, error: SinkError | None) -> bool:
        """Whether the backend lacks this signal. Once it has taken the signal, the same answer means an outage."""
        return error is not None and error.hint in NO_SUCH_SIGNAL and not self._must_exist

    async def probe(self) -> SinkError | None:
        answer = await self._exchange(self._transport.encode(b""))
        if isinstance(answer, int):
            return None
        return answer if answer.retryable else failure(OTelHint.BAD_REQUEST)

    async def send_small(self, records: Records, progress: SignalProgress) -> SinkError | None:
        """As `send`, but in one request with other small payloads that are under way. Only for a first attempt."""
        if self._shares and (share := await self._batcher.submit(records)):
            items, (request, answer) = range(records.items), share
            if isinstance(answer, int):
                if not (answer and request.can_shrink):
                    progress.accept(items, answer)
            elif answer.retryable:
                return SinkError(answer.kind, answer.hint, retry_after=answer.retry_after)
            elif answer.hint is OTelHint.TOO_LARGE:
                if request.can_shrink or records.items > 1:
                    self._halve(request)
            elif not request.can_shrink:
                progress.refuse(items, request.records, OTelHint(answer.hint))
        # If a shared request was refused or lost records, each payload finds out alone whether the fault is its own.
        return await self.send(records, progress, None)

    async def _send_together(self, payloads: Sequence[Records]) -> list[_Share | None]:
        """None for a payload that does not fit one request."""
        joined = Records(len(payloads), lambda index: payloads[index].all())
        shares: list[_Share | None] = []
        while left := range(len(shares), len(payloads)):
            request = self.envelope.fill(joined, left, self._max_bytes)
            if not request.records or len(request.body) > self._max_bytes:
                shares += [None] * len(request.items)
                continue
            answer = await self._exchange(body := self._transport.encode(request.body))
            if isinstance(answer, SinkError) and answer.retryable:
                return shares + [_Share(request, await self._explained(answer, body))] * len(left)
            if isinstance(answer, int) and answer:  # OTLP does not say whose records were dropped.
                self._shares = False
            shares += [_Share(request, answer)] * len(request.items)
        return shares

    async def send(
        self, records: Records, progress: SignalProgress, threads: Threads | None, envelope: Envelope | None = None
    ) -> SinkError | None:
        """Send what is pending. A refusal is noted in `progress`; any other failure stops it and is returned."""
        while progress.pending:
            request, body = await compute(threads, self._build, envelope or self.envelope, records, progress.pending[0])
            answer = await self._exchange(body) if request.records else 0
            if isinstance(answer, int):
                progress.accept(request.items, answer)
            elif answer.retryable:
                return await self._explained(answer, body)
            elif answer.hint is OTelHint.TOO_LARGE and request.can_shrink:
                self._halve(request)
            else:
                progress.refuse(request.items, request.records, OTelHint(answer.hint))
        return None

    def _halve(self, too_large: Request) -> None:
        self._max_bytes = min(self._max_bytes, len(too_large.body) // 2)

    async def _explained(self, error: SinkError, body: bytes) -> SinkError:
        """A server that lacks the signal may hang up on a long request before its answer can be read."""
        if error.hint is OTelHint.DISCONNECTED and not self._must_exist and len(body) > _FITS_A_SOCKET:
            answer = await self.probe()
            return answer if answer and self.is_absent(answer) else error
        return error

    def _build(self, envelope: Envelope, records: Records, items: range) -> tuple[Request, bytes]:
        request = envelope.fill(records, items, self._max_bytes)
        return request, self._transport.encode(request.body)

    async def _exchange(self, body: bytes) -> int | SinkError:
        answer = failure(OTelHint.DISCONNECTED) if self._is_closed else await self._transport.send(body)
        self._must_exist |= isinstance(answer, int)
        return answer
