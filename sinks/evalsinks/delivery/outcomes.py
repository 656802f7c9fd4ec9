"""What became of a payload at each sink, as data."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal

import msgspec

from evalsinks.delivery.sink import ErrorClass
from evalsinks.runtime.tasks import Notifier, require_loop

State = Literal["delivered", "pending", "dead"]


class Failure(msgspec.Struct, frozen=True):
    """A closed class and a fixed sentence. `rejected` counts the records refused out of a partly accepted payload."""

    kind: ErrorClass | Literal["damaged", "dropped"]
    hint: str = ""
    rejected: int = 0

    def __str__(self) -> str:
        count = f" ({self.rejected:,} records)" if self.rejected else ""
        return f"{self.kind}{count}" + (f": {self.hint}" if self.hint else "")


class Outcome(msgspec.Struct, frozen=True):
    """`pending` will be retried. `dead` is kept and needs a person."""

    state: State
    attempts: int = 0
    error: Failure | None = None
    notes: tuple[str, ...] = ()


class Receipt(msgspec.Struct, frozen=True):
    """An outcome for each sink, by name. Unless `durable`, what is pending is held in memory only."""

    outcomes: Mapping[str, Outcome]
    durable: bool = True
    redactions: Mapping[str, int] = {}

    @property
    def ok(self) -> bool:
        """Whether every sink has it."""
        return all(outcome.state == "delivered" for outcome in self.outcomes.values())


class SinkStats(msgspec.Struct, frozen=True, kw_only=True):
    """One sink's payloads since the router opened, and those left for it: accepted = delivered + pending + dead."""

    accepted: int = 0
    delivered: int = 0
    pending: int = 0
    dead: int = 0
    retried: int = 0
    in_flight: int = 0
    backlog_bytes: int = 0
    oldest_seconds: float | None = None
    """The age of the oldest payload that is pending or dead."""
    error: Failure | None = None


class _Progress:
    __slots__ = ("attempts", "dead", "error", "notes", "pending")

    def __init__(self) -> None:
        self.pending = self.attempts = 0
        self.dead: Failure | None = None
        self.error: Failure | None = None
        self.notes: tuple[str, ...] = ()

    def outcome(self) -> Outcome:
        if self.dead:
            return Outcome("dead", self.attempts, self.dead, self.notes)
        if self.pending:
            return Outcome("pending", self.attempts, self.error, self.notes)
        return Outcome("delivered", self.attempts, None, self.notes)


class Waiters:
    """What one router's deliveries share. `on_wait` is called when someone starts to wait for one."""

    def __init__(self, on_wait: Callable[[], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.on_wait = on_wait
        self.waiting: list[Notifier] = []
        self.is_closed = False

    def close(self) -> None:
        self.is_closed = True
        for notifier in self.waiting:
            notifier.notify()


class Delivery:
    """Follows a report, or all that a run has sent, to every sink. Nothing depends on keeping it."""

    def __init__(self, names: Sequence[str], waiters: Waiters) -> None:
        self.durable = True
        self.redactions: Counter[str] = Counter()
        self._progress = {name: _Progress() for name in names}
        self._waiters, self._settled = waiters, Notifier()

    def __repr__(self) -> str:
        return f"<Delivery: {self.receipt}>"

    @property
    def receipt(self) -> Receipt:
        """How things stand now."""
        outcomes = {name: progress.outcome() for name, progress in self._progress.items()}
        return Receipt(outcomes, self.durable, dict(self.redactions))

    @property
    def sinks(self) -> Collection[str]:
        return self._progress.keys()

    @property
    def is_pending(self) -> bool:
        return self._any_pending(self._progress)

    async def wait(self, timeout: float | None = None, *, sinks: Collection[str] | None = None) -> Receipt:
        """Wait until nothing is pending, the time is up or the router closes. It never raises for a sink's sake."""
        names, waiters = self._progress if sinks is None else sinks, self._waiters
        if self._any_pending(names) and not waiters.is_closed:
            require_loop(waiters.loop)
            waiters.on_wait()
            waiters.waiting.append(self._settled)
            try:
                await self._settled.until(lambda: waiters.is_closed or not self._any_pending(names), timeout)
            finally:
                waiters.waiting.remove(self._settled)
        return self.receipt

    def _any_pending(self, names: Collection[str]) -> bool:
        return any(self._progress[name].pending for name in names)

    def _expect(self, names: Iterable[str]) -> None:
        for name in names:
            if progress := self._progress.get(name):
                progress.pending += 1

    def _record(self, name: str, outcome: Outcome) -> None:
        if (progress := self._progress.get(name)) is None:
            return
        progress.attempts = max(progress.attempts, outcome.attempts)
        progress.error = outcome.error or progress.error
        if outcome.notes:
            progress.notes = tuple(dict.fromkeys(progress.notes + outcome.notes))
        if outcome.state == "dead":
            progress.dead = outcome.error
        if outcome.state != "pending":
            progress.pending -= 1
            if not progress.pending:
                self._settled.notify()
