"""Making one report of the batches that several workers have left in a store."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from evalsinks import logs
from evalsinks.api import wiring
from evalsinks.delivery.outbox.outbox import Outbox
from evalsinks.delivery.runs import shared
from evalsinks.delivery.runs.manager import RunManager
from evalsinks.delivery.runs.publisher import RunPublisher
from evalsinks.delivery.runs.run import Run
from evalsinks.delivery.runs.shared import Finished, IncompleteRunError
from evalsinks.delivery.sink import Sink, SinkError, Store, StoredObject
from evalsinks.redaction import stamps
from evalsinks.redaction.redactor import Redactor
from evalsinks.runtime.executor import DaemonExecutor as Threads

_REMEDY = "use `evalsinks runs finish`"


class _Owned(NamedTuple):
    """An owner's completed run, as one store has it. `claimed` is the workers found in any store so far."""

    run: Run
    stored: shared.StoredRun
    sinks: list[str]
    claimed: set[str]


class SharedRuns:
    def __init__(
        self, sinks: Sequence[Sink], outbox: Outbox, runs: RunManager, redactor: Redactor, *, durable_only: bool
    ) -> None:
        self._sinks, self._outbox, self._runs, self._redactor = sinks, outbox, runs, redactor
        self._durable_only = durable_only
        self._stores = [sink for sink in sinks if isinstance(sink, Store)]
        self._finishing: set[asyncio.Task[Finished]] = set()
        self._taking_in: dict[asyncio.Task[bool], _Owned] = {}

    @property
    def is_finishing(self) -> bool:
        return bool(self._finishing)

    def _names_of(self, store: Store) -> list[str]:
        return [lane.name for lane in self._outbox.lanes if lane.outlet.sink is store]

    def finish(self, id: str, source: wiring.SinkOrUrl | None, expected: int | None) -> asyncio.Task[Finished]:
        task = asyncio.create_task(self._finish(id, source, expected))
        self._finishing.add(task)
        task.add_done_callback(self._finishing.discard)
        return task

    async def _finish(self, id: str, source: wiring.SinkOrUrl | None, expected: int | None) -> Finished:
        policy = self._outbox.policy
        async with wiring.opened_store(source, self._sinks, self._outbox) as store:
            names = self._names_of(store)
            for delivery in await self._runs.flush(id):
                receipt = await delivery.wait(policy.attempt_timeout, sinks=names)
                if any(receipt.outcomes[name].state == "pending" for name in names):
                    raise IncompleteRunError("this router's own batches of the run have not reached the store yet")
            publisher = RunPublisher(self._outbox, self._redactor, Threads(1), durable_only=self._durable_only)
            return await shared.StoredRun(store, id, self._redactor, policy).finish(publisher, expected)

    def take_in_joiners(self, run: Run, ending: asyncio.Task[None]) -> None:
        """Once the owner has completed, make its report again if workers joined it. No sink delays the run for this."""
        claimed: set[str] = set()
        stamp = stamps.next_stamp()  # As of now, so that a later run with this id, or `finish_run`, outranks it.
        for store in self._stores:  # Workers on other machines share only some of them.
            stored = shared.StoredRun(store, run.id, self._redactor, self._outbox.policy)
            owned = _Owned(run, stored, self._names_of(store), claimed)
            task = asyncio.create_task(self._take_in(owned, ending, stamp))
            self._taking_in[task] = owned
            task.add_done_callback(self._taking_in.pop)

    async def _take_in(self, owned: _Owned, ending: asyncio.Task[None], stamp: int) -> bool:
        run, stored, sinks, claimed = owned
        logs.delivering.set(True)  # For this task alone.
        await asyncio.wait([ending])
        await run.delivery.wait(sinks=sinks)
        try:
            found = await stored.joiners()
        except Exception as error:
            if not (isinstance(error, SinkError) and error.kind == "permission"):  # Many roles may only write.
                logs.warn(f"a run's batches could not be listed; if workers joined it, {_REMEDY}", run=run.id)
            return False
        if found.keys() <= claimed:
            return False
        claimed.update(found)
        is_lacking = True
        try:
            sent = await _send_with(run, stored, found, stamp)
            is_lacking = False
            return sent
        except Exception as error:
            logs.warn("a run's batches could not be read back", run=run.id, error=type(error).__name__)
            return False
        finally:
            if is_lacking:
                logs.warn(f"a run's report lacks the workers that joined it; {_REMEDY}", run=run.id)

    def hurry(self) -> None:
        """For a router that is closing."""
        for owned in self._taking_in.values():
            owned.stored.hurry(self._outbox.policy.drain_timeout)

    async def finish_taking_in(self) -> bool:
        """For a router that has drained. Returns whether there is more to deliver."""
        arrived = [task for task, owned in self._taking_in.items() if not owned.run.delivery._any_pending(owned.sinks)]
        return any(await asyncio.gather(*arrived))

    async def abandon(self) -> None:
        """The batches are still in the store."""
        if tasks := [*self._finishing, *self._taking_in]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def _send_with(run: Run, stored: shared.StoredRun, found: Mapping[str, StoredObject], stamp: int) -> bool:
    """Returns whether the report was made again."""
    state = run._log.state
    if await stored.is_outranked(run._publisher.results):
        return False
    joiners = {name for name, last in found.items() if await stored.was_added_to(last, since=state.began)}
    if earlier := len(found) - len(joiners):
        message = f"workers that ended before a run began are not in its report; if they are its own, {_REMEDY}"
        logs.warn(message, run=run.id, workers=earlier)
    if joiners:  # Of two stores' reports, the one with more workers stays.
        stamp = max(stamp, state.stamp) + len(joiners) * stamps.STEP
        await stored.finish_with(joiners, replace(state, stamp=stamp), run._publisher)
    return bool(joiners)
