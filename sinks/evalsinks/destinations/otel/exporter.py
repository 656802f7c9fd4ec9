"""An open sink: one attempt at a payload across the signals, and what its outcome is."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from weakref import WeakValueDictionary

import anyio

from evalsinks.delivery.sink import Hint, SinkError
from evalsinks.destinations.otel.answers import Transport
from evalsinks.destinations.otel.channel import Channel, compute
from evalsinks.destinations.otel.contents import contents_of
from evalsinks.destinations.otel.counted import Counted
from evalsinks.destinations.otel.counting import Counting, Stream
from evalsinks.destinations.otel.hints import SKIPPED, ExportResult, OTelHint, failure
from evalsinks.destinations.otel.progress import Ledger, Progress, SignalProgress
from evalsinks.destinations.otel.resource import build_resource, encode_resource
from evalsinks.destinations.otel.settings import Endpoint, Settings, Signal
from evalsinks.destinations.otel.wire import Records
from evalsinks.redaction.payload import Payload
from evalsinks.redaction.redactor import Redactor
from evalsinks.runtime.forks import abandon_in_children
from evalsinks.runtime.tasks import gather
from evalsinks.runtime.threads import Threads

_SMALL_BYTES = 32 << 10  # Under a millisecond of work.

_Failures = Mapping[Signal, ExportResult | None]


class Exporter:
    """Made off the event loop, since it imports and reads files. Connections are made by the first request."""

    def __init__(
        self,
        settings: Settings,
        redactor: Redactor,
        ledger: Ledger,
        stream: Stream,
        threads: Threads,
        state_dir: Path | None,
    ) -> None:
        self._ledger, self._threads = ledger, threads
        resource = build_resource(settings.resource_layers, redactor)
        self._channels = {
            each.signal: Channel(each, _transport(each), encode_resource(resource, each.signal, stream.instance))
            for each in settings.endpoints
        }
        metrics = self._channels.get("metrics")
        counted = Counted(state_dir, f"{settings.name} {settings.audience} {settings.account}")
        self._counting = metrics and Counting(metrics, stream, counted)
        self._writing: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        abandon_in_children(self)

    async def close(self) -> None:
        await gather(channel.close() for channel in self._channels.values())
        if self._counting:
            await self._counting.close()

    async def check(self) -> list[Hint]:
        failures = await self._probe()
        self._raise_outage(failures)
        if all(failures.values()):
            raise _error(failures.values())
        return [SKIPPED[signal] for signal, failed in failures.items() if failed]

    async def write(self, payload: Payload) -> list[Hint]:
        if payload.streamed:  # Its assessments have gone already, in its run's batches.
            return []
        async with self._writing.setdefault(payload.digest, anyio.Lock(fast_acquire=True)):
            skipped = self._ledger.skipped_if_finished(payload.digest)
            if skipped is None:
                progress = self._ledger.progress(payload.digest)
                await self._attempt(payload, progress)
                skipped = await self._judge(progress)
                self._ledger.finish(payload.digest, skipped)
        return [SKIPPED[signal] for signal in skipped]

    async def _attempt(self, payload: Payload, progress: Progress) -> None:
        threads = self._threads if len(payload.body) > _SMALL_BYTES else None
        contents = await compute(threads, contents_of, payload)
        records = {signal: each for signal, each in contents.records.items() if signal in self._channels}
        states = progress.signals
        for state in states.values():
            state.failure = None
        if not states:  # A retry is never batched: it may be this payload that made the last request fail.
            states |= {signal: SignalProgress([range(each.items)]) for signal, each in records.items()}
            if not threads:
                await self._send_batched(records, states)
        if unsent := [signal for signal in records if states[signal].pending and not states[signal].failure]:
            await gather(self._channels[signal].send(records[signal], states[signal], threads) for signal in unsent)
        # Totals go last. An unfinished payload may be retried on another machine, which would count it again.
        self._raise_outage(progress.failures)
        if self._counting and contents.tally and ("metrics" not in states or states["metrics"].pending):
            tally = await compute(threads, contents.tally)
            states["metrics"] = await self._counting.count(payload.digest, progress, tally)

    async def _send_batched(self, records: Mapping[Signal, Records], states: dict[Signal, SignalProgress]) -> None:
        """The batchers run concurrently. A task group here would add a tenth to a small write's CPU."""
        channels = self._channels
        futures = {
            signal: channels[signal].submit(records[signal]) for signal in records if channels[signal].is_batching
        }
        try:
            for future in futures.values():
                await future
        finally:  # If cancelled, keep what one signal achieved while the other hung.
            for signal, future in futures.items():
                if not (future.cancel() or future.cancelled() or future.exception()):
                    states[signal] = future.result()

    async def _judge(self, progress: Progress) -> tuple[Signal, ...]:
        """The signals that were skipped, if the payload counts as delivered."""
        self._raise_outage(failures := progress.failures)
        if failures and all(failures.values()):
            # If the destination takes another signal, the address is right and waiting will not help.
            is_right_address = len(failures) < len(self._channels) and not all((await self._probe()).values())
            raise failure(OTelHint.NO_CARRIER) if is_right_address else _error(failures.values())
        states = progress.signals.values()
        if rejected := sum(state.refused_records + state.dropped_records for state in states):
            hint = next((state.refusal for state in states if state.refusal), OTelHint.PARTLY_REJECTED)
            for state in states:
                state.requeue_refused()
            raise failure(hint, rejected=rejected)
        return tuple(signal for signal, failed in failures.items() if failed)

    async def _probe(self) -> _Failures:
        return dict(zip(self._channels, await gather(each.probe() for each in self._channels.values()), strict=True))

    def _raise_outage(self, failures: _Failures) -> None:
        if outages := [
            each for signal, each in failures.items() if each and not self._channels[signal].is_absent(each)
        ]:
            raise _error(outages)


def _error(results: Iterable[ExportResult | None]) -> SinkError:
    """The failure that asks for the longest wait."""
    hint, wait = max(
        ((each.error, each.retry_after) for each in results if each and each.error), key=lambda each: each[1] or 0
    )
    return failure(hint, retry_after=wait)


def _transport(endpoint: Endpoint) -> Transport:
    if endpoint.address.is_grpc:
        from evalsinks.destinations.otel.over_grpc import GrpcTransport

        return GrpcTransport(endpoint)
    from evalsinks.destinations.otel.over_http import HttpTransport

    return HttpTransport(endpoint)
