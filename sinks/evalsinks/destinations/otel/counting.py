"""Adding payloads to the totals, once each, and exporting those."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from evalsinks.delivery.sink import SinkError
from evalsinks.delivery.threads import Threads
from evalsinks.destinations.otel.channel import Channel
from evalsinks.destinations.otel.counted import Counted, Export
from evalsinks.destinations.otel.hints import MAY_HAVE_ARRIVED
from evalsinks.destinations.otel.metrics import Series, Tally, Totals
from evalsinks.destinations.otel.progress import Progress, SignalProgress
from evalsinks.destinations.otel.wire import Envelope, Records
from evalsinks.destinations.sharing import Sharing


class Stream:
    """One instance's totals, which outlast closing the sink and opening it again."""

    def __init__(self, instance: str) -> None:
        self.instance = instance
        self.totals = Totals()
        self.unanswered: Export | None = None
        self.in_doubt: set[Series] = set()
        """The unanswered export's. They go with each later one, which so takes its place."""


class _Member(NamedTuple):
    digest: str
    progress: Progress
    tally: Tally


class _Sent(NamedTuple):
    progress: SignalProgress
    error: SinkError | None = None


class _Plan(NamedTuple):
    elsewhere: dict[str, Export | None]
    """The payloads that other totals have, each with the export to repeat."""
    export: Export | None = None
    undo: Callable[[], None] = lambda: None


class Counting:
    """One export is under way at a time, so that totals arrive in order. Writes that come meanwhile share the next."""

    def __init__(self, channel: Channel, stream: Stream, counted: Counted, threads: Threads) -> None:
        self._channel, self._stream, self._counted, self._threads = channel, stream, counted, threads
        self._sharing = Sharing(self._export)

    async def count(self, digest: str, progress: Progress, tally: Tally) -> SinkError | None:
        """Return once the destination has answered for totals that include this payload."""
        sent, error = await self._sharing.join(_Member(digest, progress, tally))
        if error:
            return SinkError(error.kind, error.hint, retry_after=error.retry_after)
        progress.signals["metrics"] = replace(sent, pending=[])
        return None

    async def close(self) -> None:
        """After closing the channel."""
        await self._sharing.idle()
        await self._threads.run(self._counted.close)

    async def _export(self, members: Sequence[_Member]) -> list[_Sent]:
        elsewhere, export, undo = await self._threads.run(self._plan, members)
        own = await self._send_own(export, undo) if export else _Sent(SignalProgress([]))
        if own.progress.refusal and len(members) > 1:  # One payload's names must not spoil the others.
            return [sent for member in members for sent in await self._export([member])]
        repeats = {export.instance: export for export in elsewhere.values() if export}
        repeated = {instance: await self._send(export) for instance, export in repeats.items()}

        def outcome(digest: str) -> _Sent:
            if digest not in elsewhere:
                return own
            return repeated[theirs.instance] if (theirs := elsewhere[digest]) else _Sent(SignalProgress([]))

        return [outcome(member.digest) for member in members]

    def _plan(self, members: Sequence[_Member]) -> _Plan:
        """Count what is new, and note that before anything leaves. It blocks."""
        elsewhere = self._counted.find(member.digest for member in members if not member.progress.is_counted)
        own = [member for member in members if member.digest not in elsewhere]
        return _Plan(elsewhere, *self._add(own)) if own else _Plan(elsewhere)

    def _add(self, members: Sequence[_Member]) -> tuple[Export, Callable[[], None]]:
        stream, new = self._stream, [member for member in members if not member.progress.is_counted]
        before = stream.totals.add(member.tally for member in new)
        unanswered, in_doubt, digests = stream.unanswered, stream.in_doubt, [member.digest for member in new]
        stream.in_doubt = in_doubt | stream.totals.series_of(member.tally for member in members)
        export = Export(stream.instance, self._channel.envelope.resource, stream.totals.metrics(stream.in_doubt))
        stream.unanswered = export
        for member in new:
            member.progress.is_counted = True
        self._counted.note(digests, export)

        def undo() -> None:
            stream.totals.undo(before)
            stream.unanswered, stream.in_doubt = unanswered, in_doubt
            for member in new:
                member.progress.is_counted = False
            self._threads.submit(self._counted.undo, digests, export, unanswered)

        return export, undo

    async def _send_own(self, export: Export, undo: Callable[[], None]) -> _Sent:
        sent, error = await self._send(export)
        if not (sent.has_arrived or (error and error.hint in MAY_HAVE_ARRIVED)):
            undo()  # The retry may fall to another machine, which would count these payloads too.
        if not error:  # After a refusal too, or a series in doubt could spoil every later export.
            self._stream.unanswered, self._stream.in_doubt = None, set()
        return _Sent(sent, error)

    async def _send(self, export: Export) -> _Sent:
        sent = SignalProgress([range(len(export.metrics))])
        records = Records(len(export.metrics), lambda index: [export.metrics[index]])
        error = await self._channel.send(records, sent, None, Envelope(export.resource))
        if sent.has_arrived and not error:
            self._threads.submit(self._counted.answered, export)  # Nobody waits: at worst it is repeated.
        return _Sent(sent, error)
