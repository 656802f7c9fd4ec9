"""Adding payloads to the totals, once each, and exporting those."""

import asyncio
from dataclasses import dataclass, field, replace

from evalsinks.delivery.sink import SinkError
from evalsinks.delivery.threads import Threads
from evalsinks.destinations.otel.channel import Channel
from evalsinks.destinations.otel.hints import MAY_HAVE_ARRIVED
from evalsinks.destinations.otel.metrics import Tally, Totals
from evalsinks.destinations.otel.progress import Progress, SignalProgress

_FEW_RECORDS = 16


@dataclass
class _Round:
    """The writes that share one export."""

    members: dict[int, tuple[Progress, Tally]] = field(default_factory=dict)
    outcome: SignalProgress | SinkError | None = None


class Counting:
    """One export is under way at a time, so that totals arrive in order. Writes that come meanwhile share the next."""

    def __init__(self, channel: Channel, totals: Totals, threads: Threads) -> None:
        self._channel, self._totals, self._threads = channel, totals, threads
        self._turn = asyncio.Lock()
        self._next = _Round()

    async def count(self, progress: Progress, tally: Tally) -> SinkError | None:
        """Return once the destination has answered for totals that include this payload."""
        joined = self._next
        joined.members[id(progress)] = progress, tally
        try:
            async with self._turn:
                if joined is self._next:
                    await asyncio.sleep(0)  # Lets writes that are ready now join.
                    self._next = _Round()
                outcome = joined.outcome = joined.outcome or await self._export(joined)
        finally:
            del joined.members[id(progress)]
        if isinstance(outcome, SinkError):
            return SinkError(outcome.kind, outcome.hint, retry_after=outcome.retry_after)
        progress.signals["metrics"] = replace(outcome, pending=[])
        return None

    async def _export(self, joined: _Round) -> SignalProgress | SinkError:
        new = [(progress, tally) for progress, tally in joined.members.values() if not progress.is_counted]
        before = self._totals.add(tally for _, tally in new)
        for progress, _ in new:
            progress.is_counted = True
        records = self._totals.records(tally for _, tally in joined.members.values())
        sent = SignalProgress([range(records.items)])
        error = await self._channel.send(records, sent, self._threads if records.items > _FEW_RECORDS else None)
        if not (sent.has_arrived or (error and error.hint in MAY_HAVE_ARRIVED)):
            # The retry may fall to another process, which would count these payloads too.
            self._totals.undo(before)
            for progress, _ in new:
                progress.is_counted = False
        return error or sent
