"""Adds each payload to the cumulative totals once, and exports them."""

import uuid
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from evalsinks.destinations.otel.hints import MAY_HAVE_ARRIVED
from evalsinks.destinations.otel.metric_dedup import MetricDedupStore, MetricSnapshot
from evalsinks.destinations.otel.metrics import CumulativeTotals, MetricDeltas, Series
from evalsinks.destinations.otel.progress import PayloadProgress, SignalProgress
from evalsinks.destinations.otel.signal_exporter import SignalExporter
from evalsinks.destinations.otel.wire import Records
from evalsinks.runtime.batching import Batcher
from evalsinks.runtime.executor import DaemonExecutor


class MetricState:
    """One instance's totals, which outlast closing the sink and opening it again."""

    def __init__(self) -> None:
        self.instance = str(uuid.uuid4())
        self.thread = DaemonExecutor(1)
        """Orders changes to the totals. `Threads` would start the next call while a cancelled one still runs."""
        self.totals = CumulativeTotals()
        self.unacknowledged: MetricSnapshot | None = None
        self.in_doubt: set[Series] = set()
        """Series sent but not acknowledged. Each later stored snapshot includes them, as it replaces the last."""


class _MetricWrite(NamedTuple):
    digest: str
    progress: PayloadProgress
    deltas: MetricDeltas


_Addition = tuple[MetricSnapshot, Set[Series], Callable[[], None]]
"""The snapshot to send, its series, and a function that rolls the addition back."""


class MetricExporter:
    """Exports totals one snapshot at a time, so that they arrive in order. Waiting writes share the next."""

    def __init__(self, exporter: SignalExporter, state: MetricState, dedup: MetricDedupStore) -> None:
        self._exporter, self._state, self._dedup = exporter, state, dedup
        self._batcher = Batcher(self._export_batch, abandonable=True)

    async def export(self, digest: str, progress: PayloadProgress, deltas: MetricDeltas) -> SignalProgress:
        """Return once the destination has answered for totals that include this payload."""
        sent = await self._batcher.submit(_MetricWrite(digest, progress, deltas))
        return replace(sent, pending=[*sent.pending])  # A copy, since other writes share it.

    async def close(self) -> None:
        """Close the signal's exporter first, which ends any request in flight."""
        await self._batcher.idle()
        await self._state.thread.run(self._dedup.close)

    async def _export_batch(self, writes: Sequence[_MetricWrite]) -> list[SignalProgress]:
        """Export the writes together, or one by one after a failure, which one payload's series may have caused."""
        is_batch = len(writes) > 1
        if is_batch and any(write.progress.is_counted for write in writes):
            return await self._export_each(writes)
        elsewhere, addition = await self._state.thread.run(self._prepare, writes)
        own = await self._send_own(*addition) if addition else SignalProgress([])
        if is_batch and (own.refusal or own.dropped_records):
            return await self._export_each(writes)
        repeats = {snapshot.instance: snapshot for snapshot in elsewhere.values() if snapshot}
        repeated = {instance: await self._send(snapshot) for instance, snapshot in repeats.items()}
        others = {digest: repeated[each.instance] if each else SignalProgress([]) for digest, each in elsewhere.items()}
        return [others.get(write.digest, own) for write in writes]

    async def _export_each(self, writes: Sequence[_MetricWrite]) -> list[SignalProgress]:
        return [sent for write in writes for sent in await self._export_batch([write])]

    def _prepare(self, writes: Sequence[_MetricWrite]) -> tuple[dict[str, MetricSnapshot | None], _Addition | None]:
        """Find the payloads that other totals have, and add the rest. It blocks."""
        elsewhere = self._dedup.find(write.digest for write in writes if not write.progress.is_counted)
        own = [write for write in writes if write.digest not in elsewhere]
        return elsewhere, self._add(own) if own else None

    def _add(self, writes: Sequence[_MetricWrite]) -> _Addition:
        state, new = self._state, [write for write in writes if not write.progress.is_counted]
        before = state.totals.add(write.deltas for write in new)
        unacknowledged, in_doubt, digests = state.unacknowledged, state.in_doubt, [write.digest for write in new]
        series = state.totals.series_of(write.deltas for write in writes)
        recorded = snapshot = MetricSnapshot(state.instance, self._exporter.resource, state.totals.metrics(series))
        if others := in_doubt - series:  # Stored but not sent: they may be why their own export failed.
            recorded = snapshot._replace(metrics=snapshot.metrics + state.totals.metrics(others))
        state.unacknowledged, state.in_doubt = recorded, in_doubt | series
        for write in new:
            write.progress.is_counted = True
        is_recorded = self._dedup.record(digests, recorded)

        def undo() -> None:
            if is_recorded and not self._dedup.undo(digests, recorded, unacknowledged):
                return  # The file says that these totals have the payloads, so they must keep them.
            state.totals.undo(before)
            state.unacknowledged, state.in_doubt = unacknowledged, in_doubt
            for write in new:
                write.progress.is_counted = False

        return snapshot, series, undo

    async def _send_own(
        self, snapshot: MetricSnapshot, series: Set[Series], undo: Callable[[], None]
    ) -> SignalProgress:
        state, sent = self._state, await self._send(snapshot)
        if not (sent.has_arrived or (sent.failure and sent.failure.error in MAY_HAVE_ARRIVED)):
            await state.thread.run(undo)  # The retry may fall to another machine, which would count these too.
        if not sent.failure:  # Also after a refusal, or a refused series would be in every later stored snapshot.
            state.in_doubt = state.in_doubt.difference(series)
            state.unacknowledged = state.unacknowledged if state.in_doubt else None
        return sent

    async def _send(self, snapshot: MetricSnapshot) -> SignalProgress:
        sent = SignalProgress([range(len(snapshot.metrics))])
        records = Records(len(snapshot.metrics), lambda index: [snapshot.metrics[index]])
        await self._exporter.send(records, sent, None, snapshot.resource)
        if sent.has_arrived and not sent.failure:
            await self._state.thread.run(self._dedup.acknowledge, snapshot)
        return sent
