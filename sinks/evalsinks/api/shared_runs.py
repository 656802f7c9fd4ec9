"""Making one report of the batches that several workers have left in a store."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from evalsinks import logs
from evalsinks.api import wiring
from evalsinks.delivery.outbox.outbox import Outbox
from evalsinks.delivery.runs import finishing
from evalsinks.delivery.runs.finishing import Finished, IncompleteRunError
from evalsinks.delivery.runs.keeper import RunKeeper
from evalsinks.delivery.runs.publisher import Publisher
from evalsinks.delivery.runs.run import Run
from evalsinks.delivery.sink import Sink, Store
from evalsinks.delivery.threads import Threads
from evalsinks.redaction.redactor import Redactor


class SharedRuns:
    def __init__(
        self, sinks: Sequence[Sink], outbox: Outbox, runs: RunKeeper, redactor: Redactor, *, durable_only: bool
    ) -> None:
        self._sinks, self._outbox, self._runs, self._redactor = sinks, outbox, runs, redactor
        self._durable_only = durable_only
        self._store = next((sink for sink in sinks if isinstance(sink, Store)), None)
        self._finishing: set[asyncio.Task[Finished]] = set()
        self._taking_in: dict[asyncio.Task[bool], Run] = {}

    @property
    def is_finishing(self) -> bool:
        return bool(self._finishing)

    def _names_of(self, store: Store | None) -> list[str]:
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
            publisher = Publisher(self._outbox, self._redactor, Threads(1), durable_only=self._durable_only)
            return await finishing.StoredRun(store, id, self._redactor, policy).finish(publisher, expected)

    def take_in_joiners(self, run: Run, ending: asyncio.Task[None]) -> None:
        """Once the owner has completed, make its report again if workers joined it. No sink delays the run for this."""
        if self._store:
            task = asyncio.create_task(self._take_in(run, ending, self._store))
            self._taking_in[task] = run
            task.add_done_callback(self._taking_in.pop)

    async def _take_in(self, run: Run, ending: asyncio.Task[None], store: Store) -> bool:
        stored, joiners = finishing.StoredRun(store, run.id, self._redactor, self._outbox.policy), set[str]()
        await asyncio.wait([ending])
        await run.delivery.wait(sinks=self._names_of(store))
        with suppress(Exception):  # Credentials often allow writing alone.
            joiners = await stored.joiners_since(run._log.state.head.started_at)
        try:
            if joiners:
                await stored.finish_with(joiners, run._log.state.head, run._publisher)
                joiners = set()
                return True
        except Exception as error:
            logs.warn("a run's batches could not be read back", run=run.id, error=type(error).__name__)
        finally:
            if joiners:
                logs.warn("a run's report lacks the workers that joined it; use `evalsinks runs finish`", run=run.id)
        return False

    async def finish_taking_in(self) -> bool:
        """For a router that has drained. Returns whether there is more to deliver."""
        names = self._names_of(self._store)
        arrived = [task for task, run in self._taking_in.items() if not run.delivery._any_pending(names)]
        return any(await asyncio.gather(*arrived))

    async def abandon(self) -> None:
        """The batches are still in the store."""
        if tasks := [*self._finishing, *self._taking_in]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
