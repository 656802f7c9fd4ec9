"""An open sink: one attempt at a payload across the signals, and what its outcome is."""

import uuid
from pathlib import Path
from weakref import WeakValueDictionary

import anyio

from evalsinks.delivery.sink import Hint, SinkError
from evalsinks.destinations.otel.channel import Channel, Transport, compute
from evalsinks.destinations.otel.contents import contents_of
from evalsinks.destinations.otel.counted import Counted
from evalsinks.destinations.otel.counting import Counting, Stream
from evalsinks.destinations.otel.hints import SKIPPED, OTelHint, failure
from evalsinks.destinations.otel.progress import Ledger, Progress, SignalProgress
from evalsinks.destinations.otel.resource import build_resource, with_instance
from evalsinks.destinations.otel.settings import Endpoint, Settings, Signal
from evalsinks.destinations.otel.wire import resource_of
from evalsinks.redaction.payload import Payload
from evalsinks.redaction.redactor import Redactor
from evalsinks.runtime.forks import abandon_in_children
from evalsinks.runtime.tasks import gather
from evalsinks.runtime.threads import Threads

_SMALL_BYTES = 32 << 10  # Under a millisecond of work.

_Answers = dict[Signal, SinkError | None]


class Memory:
    """What outlasts closing and opening again, but not a fork."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.stream = Stream(str(uuid.uuid4()))


class Exporter:
    """Made off the event loop, since it imports and reads files. Connections are made by the first request."""

    def __init__(
        self, settings: Settings, redactor: Redactor, memory: Memory, threads: Threads, state_dir: Path | None
    ) -> None:
        self._ledger, self._threads = memory.ledger, threads
        resource, instance = build_resource(settings.resource_layers, redactor), memory.stream.instance
        self._channels = {
            each.signal: Channel(
                each, _transport(each), resource_of(with_instance(resource, each.signal, instance).attributes)
            )
            for each in settings.endpoints
        }
        metrics = self._channels.get("metrics")
        counted = Counted(state_dir, f"{settings.name} {settings.audience} {settings.account}")
        self._counting = metrics and Counting(metrics, memory.stream, counted)
        self._writing: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        abandon_in_children(self)

    async def close(self) -> None:
        await gather(channel.close() for channel in self._channels.values())
        if self._counting:
            await self._counting.close()

    async def check(self) -> list[Hint]:
        answers = await self._probe()
        self._raise_outage(answers)
        if error := _if_all_failed(answers):
            raise error
        return [SKIPPED[signal] for signal, error in answers.items() if error]

    async def write(self, payload: Payload) -> list[Hint]:
        if payload.streamed:  # Its assessments have gone already, in its run's batches.
            return []
        async with self._writing.setdefault(payload.digest, anyio.Lock(fast_acquire=True)):
            skipped = self._ledger.skipped_if_finished(payload.digest)
            if skipped is None:
                progress = self._ledger.progress(payload.digest)
                skipped = await self._judge(await self._attempt(payload, progress), progress)
                self._ledger.finish(payload.digest, skipped)
        return [SKIPPED[signal] for signal in skipped]

    async def _attempt(self, payload: Payload, progress: Progress) -> _Answers:
        threads = self._threads if len(payload.body) > _SMALL_BYTES else None
        contents = await compute(threads, contents_of, payload)
        sends = {}
        for signal, records in contents.records.items():
            if channel := self._channels.get(signal):
                # A retry goes alone: it may be this payload that made the last request fail.
                is_alone = threads or signal in progress.signals
                state = progress.signals.setdefault(signal, SignalProgress([range(records.items)]))
                sends[signal] = (
                    channel.send(records, state, threads) if is_alone else channel.send_small(records, state)
                )
        answers = dict(zip(sends, await gather(sends.values()), strict=True))
        # Totals go last. An unfinished payload may be retried on another machine, which would count it again.
        self._raise_outage(answers)
        if self._counting and contents.tally:
            answers["metrics"] = None
            if "metrics" not in progress.signals or progress.signals["metrics"].pending:
                tally = await compute(threads, contents.tally)
                answers["metrics"] = await self._counting.count(payload.digest, progress, tally)
        return answers

    async def _judge(self, answers: _Answers, progress: Progress) -> tuple[Signal, ...]:
        """The signals that were skipped, if the payload counts as delivered."""
        self._raise_outage(answers)
        if error := _if_all_failed(answers):
            # If the destination takes another signal, the address is right and waiting will not help.
            is_right_address = len(answers) < len(self._channels) and not _if_all_failed(await self._probe())
            raise failure(OTelHint.NO_CARRIER) if is_right_address else error
        states = progress.signals.values()
        if rejected := sum(state.refused_records + state.dropped_records for state in states):
            hint = next((state.refusal for state in states if state.refusal), OTelHint.PARTLY_REJECTED)
            for state in states:
                state.requeue_refused()
            raise failure(hint, rejected=rejected)
        return tuple(signal for signal, error in answers.items() if error)

    async def _probe(self) -> _Answers:
        errors = await gather(channel.probe() for channel in self._channels.values())
        return dict(zip(self._channels, errors, strict=True))

    def _raise_outage(self, answers: _Answers) -> None:
        """Of several failures, raise the one that asks for the longest wait."""
        errors = [error for signal, error in answers.items() if error and not self._channels[signal].is_absent(error)]
        if errors:
            raise max(errors, key=lambda error: error.retry_after or 0)


def _if_all_failed(answers: _Answers) -> SinkError | None:
    return next(iter(answers.values()), None) if all(answers.values()) else None


def _transport(endpoint: Endpoint) -> Transport:
    if endpoint.address.is_grpc:
        from evalsinks.destinations.otel.over_grpc import GrpcTransport

        return GrpcTransport(endpoint)
    from evalsinks.destinations.otel.over_http import HttpTransport

    return HttpTransport(endpoint)
