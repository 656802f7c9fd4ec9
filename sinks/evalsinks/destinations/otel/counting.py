"""Adding payloads to the totals, once each, and exporting those."""

import uuid
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from evalsinks.destinations.otel.channel import Channel
from evalsinks.destinations.otel.counted import Counted, Export
from evalsinks.destinations.otel.hints import MAY_HAVE_ARRIVED
from evalsinks.destinations.otel.metrics import Series, Tally, Totals
from evalsinks.destinations.otel.progress import Progress, SignalProgress
from evalsinks.destinations.otel.wire import Records
from evalsinks.runtime.batching import Batcher
from evalsinks.runtime.executor import DaemonExecutor


class Stream:
    """One instance's totals, which outlast closing the sink and opening it again."""

    def __init__(self) -> None:
        self.instance = str(uuid.uuid4())
        self.thread = DaemonExecutor(1)
        """Orders changes to the totals. `Threads` would start the next call while a cancelled one still runs."""
        self.totals = Totals()
        self.unanswered: Export | None = None
        self.in_doubt: set[Series] = set()
        """Sent without an answer. Each later note covers them too, and so takes the last one's place."""


class _Member(NamedTuple):
    digest: str
    progress: Progress
    tally: Tally


_Addition = tuple[Export, Set[Series], Callable[[], None]]
"""The export, its series, and a function that takes the addition back."""


class Counting:
    """One export is under way at a time, so that totals arrive in order. Writes that come meanwhile share the next."""

    def __init__(self, channel: Channel, stream: Stream, counted: Counted) -> None:
        self._channel, self._stream, self._counted = channel, stream, counted
        self._batcher = Batcher(self._export, abandonable=True)

    async def count(self, digest: str, progress: Progress, tally: Tally) -> SignalProgress:
        """Return once the destination has answered for totals that include this payload."""
        sent = await self._batcher.submit(_Member(digest, progress, tally))
        return replace(sent, pending=[*sent.pending])  # A copy, since other writes share it.

    async def close(self) -> None:
        """After closing the channel."""
        await self._batcher.idle()
        await self._stream.thread.run(self._counted.close)

    async def _export(self, members: Sequence[_Member]) -> list[SignalProgress]:
        """One payload's names must not spoil the others, so where that may have happened, each goes alone."""
        is_shared = len(members) > 1
        if is_shared and any(member.progress.is_counted for member in members):
            return await self._export_each(members)
        elsewhere, addition = await self._stream.thread.run(self._plan, members)
        own = await self._send_own(*addition) if addition else SignalProgress([])
        if is_shared and (own.refusal or own.dropped_records):
            return await self._export_each(members)
        repeats = {export.instance: export for export in elsewhere.values() if export}
        repeated = {instance: await self._send(export) for instance, export in repeats.items()}
        others = {digest: repeated[each.instance] if each else SignalProgress([]) for digest, each in elsewhere.items()}
        return [others.get(member.digest, own) for member in members]

    async def _export_each(self, members: Sequence[_Member]) -> list[SignalProgress]:
        return [sent for member in members for sent in await self._export([member])]

    def _plan(self, members: Sequence[_Member]) -> tuple[dict[str, Export | None], _Addition | None]:
        """Find the payloads that other totals have, and add the rest. It blocks."""
        elsewhere = self._counted.find(member.digest for member in members if not member.progress.is_counted)
        own = [member for member in members if member.digest not in elsewhere]
        return elsewhere, self._add(own) if own else None

    def _add(self, members: Sequence[_Member]) -> _Addition:
        stream, new = self._stream, [member for member in members if not member.progress.is_counted]
        before = stream.totals.add(member.tally for member in new)
        unanswered, in_doubt, digests = stream.unanswered, stream.in_doubt, [member.digest for member in new]
        series = stream.totals.series_of(member.tally for member in members)
        noted = export = Export(stream.instance, self._channel.resource, stream.totals.metrics(series))
        if others := in_doubt - series:  # They are not sent: they may be why their own export failed.
            noted = export._replace(metrics=export.metrics + stream.totals.metrics(others))
        stream.unanswered, stream.in_doubt = noted, in_doubt | series
        for member in new:
            member.progress.is_counted = True
        is_noted = self._counted.note(digests, noted)

        def undo() -> None:
            if is_noted and not self._counted.undo(digests, noted, unanswered):
                return  # The file says that these totals have the payloads, so they must keep them.
            stream.totals.undo(before)
            stream.unanswered, stream.in_doubt = unanswered, in_doubt
            for member in new:
                member.progress.is_counted = False

        return export, series, undo

    async def _send_own(self, export: Export, series: Set[Series], undo: Callable[[], None]) -> SignalProgress:
        stream, sent = self._stream, await self._send(export)
        if not (sent.has_arrived or (sent.failure and sent.failure.error in MAY_HAVE_ARRIVED)):
            await stream.thread.run(undo)  # The retry may fall to another machine, which would count these too.
        if not sent.failure:  # After a refusal too, or a series in doubt could spoil every later note.
            stream.in_doubt = stream.in_doubt.difference(series)
            stream.unanswered = stream.unanswered if stream.in_doubt else None
        return sent

    async def _send(self, export: Export) -> SignalProgress:
        sent = SignalProgress([range(len(export.metrics))])
        records = Records(len(export.metrics), lambda index: [export.metrics[index]])
        await self._channel.send(records, sent, None, export.resource)
        if sent.has_arrived and not sent.failure:
            await self._stream.thread.run(self._counted.answered, export)
        return sent
