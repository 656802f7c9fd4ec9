"""One sink's way through the backlog: what to send next, how many at once, and when to try again."""

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from evalsinks import logs
from evalsinks.delivery.guard import GuardedSink
from evalsinks.delivery.outbox.file import OutboxRecord
from evalsinks.delivery.outbox.segment import Segment
from evalsinks.delivery.outcomes import Failure, Outcome, State
from evalsinks.delivery.retry import Attempt
from evalsinks.delivery.settings import DeliverySettings, back_off
from evalsinks.delivery.sink import on_progress as progress_callback
from evalsinks.delivery.storage.disk import STORAGE_ERRORS
from evalsinks.redaction.payload import Payload

# Whatever does not fit these bounds stays on disk, and is read when its turn comes.
_MAX_READY = 1024
_MAX_WAITING = 256
_READ_AHEAD = 256
_MAX_READY_BYTES = 16 << 20
_MAX_BYTES_IN_FLIGHT = 64 << 20
_QUIET_SECONDS = 0.5
# In a stream of small payloads, starting several together lets a sink share its trips, and takes half the CPU.
_GATHER_SECONDS = 0.04
_GATHER_BYTES = 256 << 10

_DAMAGED = Failure("damaged", "The stored copy is damaged, so it was not sent. Send the original again.")
_UNREADABLE = Failure("unavailable", "The outbox could not be read. Check the state folder's disk.")


@dataclass(slots=True, eq=False)
class _Job:
    backlog: Segment
    entry: OutboxRecord
    payload: Payload | None = None
    attempts: int = 0
    times_blocked: int = 0


class SinkWorker:
    """While the sink fails, the lane probes it with one payload at a time; each success then allows one more."""

    def __init__(
        self, index: int, outlet: GuardedSink, policy: DeliverySettings, on_progress: Callable[[], None]
    ) -> None:
        self.index, self.name, self.outlet = index, outlet.name, outlet
        self.accepted = self.delivered = self.retried = 0
        self.error: Failure | None = None
        """The latest failure, until a write succeeds."""
        self.stalled = False
        """Whether a caller has already waited for this sink in vain."""
        self.on_delivered: Callable[[str, int], None] | None = None
        """Given the sink's name and the stamp of each payload delivered."""
        self._policy, self._on_progress = policy, on_progress
        self._loop = asyncio.get_running_loop()
        self._cursors: dict[Segment, int] = {}
        self._rewinds: dict[Segment, int] = {}
        self._ready: deque[_Job] = deque()
        self._waiting: list[tuple[float, int, _Job]] = []
        self._in_flight: dict[_Job, asyncio.Task[None]] = {}
        self._reading: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._order = itertools.count()
        self._ready_bytes = self._bytes_in_flight = self._failures = 0
        self._width = policy.concurrency
        self._last_failure: tuple[float, _Job | None] = (0.0, None)
        self._paused_until = self._asked_to_wait_until = self._moved_at = 0.0
        self._offered_at, self._gathering_until = float("-inf"), 0.0
        self._longest_pause = float("inf")
        self.is_stopped = False

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def is_down(self) -> bool:
        return self.error is not None or self.stalled

    @property
    def is_behind(self) -> bool:
        """Down, or possibly hung: that takes a whole time limit to show as a failure."""
        return self.is_down or (bool(self._in_flight) and self._loop.time() - self._moved_at > _QUIET_SECONDS)

    def oldest_held(self, backlog: Segment) -> int | None:
        return min((job.entry.stamp for job in self._jobs() if job.backlog is backlog), default=None)

    def _jobs(self) -> list[_Job]:
        return [*self._ready, *self._in_flight, *(job for _, _, job in self._waiting)]

    def follow(self, backlog: Segment) -> None:
        """Read this backlog from its start, also if it has been read before."""
        if self._cursors.setdefault(backlog, 0):
            self._rewinds[backlog] = 0
        self.advance()

    def forget(self, backlog: Segment) -> None:
        """Only for an adopted backlog. What is under way from it stays pending on disk."""
        for job in [job for job in self._in_flight if job.backlog is backlog]:
            self._in_flight.pop(job).cancel()
            self._bytes_in_flight -= job.entry.size
        self._ready = deque(job for job in self._ready if job.backlog is not backlog)
        self._waiting = sorted(item for item in self._waiting if item[2].backlog is not backlog)
        self._cursors.pop(backlog, None)
        self._rewinds.pop(backlog, None)
        self.advance()

    def offer(self, backlog: Segment, entry: OutboxRecord, payload: Payload) -> None:
        """Take a new payload straight from memory, if the lane has kept up. Call `advance` afterwards."""
        if self._cursors[backlog] == entry.id - 1 and len(self._ready) < _MAX_READY:
            self._cursors[backlog] = entry.id
            keep = not self._ready or self._ready_bytes + entry.size <= _MAX_READY_BYTES
            self._ready_bytes += entry.size * keep
            self._ready.append(_Job(backlog, entry, payload if keep else None))
            self._gather()

    def _gather(self) -> None:
        now = self._loop.time()
        if len(self._ready) >= self._policy.concurrency or self._ready_bytes >= _GATHER_BYTES:
            self._gathering_until = 0.0
        elif len(self._ready) == 1 and now - self._offered_at < _GATHER_SECONDS / 4:
            self._gathering_until = now + _GATHER_SECONDS
        self._offered_at = now

    def stop_gathering(self) -> None:
        if self._gathering_until:
            self._gathering_until = 0.0
            self.advance()

    def advance(self) -> None:
        """Start whatever may start now, and set the timer for the rest."""
        if self.is_stopped:
            return
        now = self._loop.time()
        resume_at = max(self._paused_until, self._asked_to_wait_until, self._gathering_until)
        while now >= resume_at and self._has_room() and (job := self._next_job(now)):
            self._moved_at = self._moved_at if self._in_flight else now
            self._bytes_in_flight += job.entry.size
            self._in_flight[job] = self._loop.create_task(self._send(job))
        if len(self._ready) < _READ_AHEAD // 4 and self._reading is None and (backlog := self._unread()):
            self._reading = self._loop.create_task(self._read(backlog))
        due = now if self._ready else self._waiting[0][0] if self._waiting else None
        if self._timer:
            self._timer.cancel()
        needs_timer = due is not None and self._has_room()
        self._timer = self._loop.call_at(max(due or 0, resume_at), self.advance) if needs_timer else None

    def _has_room(self) -> bool:
        return len(self._in_flight) < self._width and self._bytes_in_flight < _MAX_BYTES_IN_FLIGHT

    def _next_job(self, now: float) -> _Job | None:
        # While failing, untried payloads go first: the fault may lie with those already tried.
        if self._waiting and self._waiting[0][0] <= now and not (self.error and self._ready):
            return heapq.heappop(self._waiting)[2]
        if not self._ready:
            return None
        job = self._ready.popleft()
        self._ready_bytes -= job.entry.size if job.payload else 0
        return job

    def _unread(self) -> Segment | None:
        for backlog, cursor in self._cursors.items():
            if cursor >= backlog.last_id and backlog in self._rewinds and not self._ready:
                cursor = self._cursors[backlog] = self._rewinds.pop(backlog)  # noqa: PLW2901
            if cursor < backlog.last_id:
                return backlog
        return None

    async def _read(self, backlog: Segment) -> None:
        up_to, held = backlog.last_id, {job.entry.id for job in self._jobs() if job.backlog is backlog}
        try:
            if backlog in self._cursors:
                entries = await backlog.run(
                    backlog.file.pending, self.index, self._cursors[backlog], up_to, _READ_AHEAD
                )
                self._take(backlog, entries, held, entries[-1].id if len(entries) == _READ_AHEAD else up_to)
        except STORAGE_ERRORS:
            await asyncio.sleep(1 if backlog in self._cursors else 0)
        self._reading = None
        self.advance()

    def _take(self, backlog: Segment, entries: list[OutboxRecord], held: set[int], cursor: int) -> None:
        if backlog in self._cursors:
            self._cursors[backlog] = cursor
            for entry in entries:
                if entry.id not in held and not backlog.is_settled_unwritten(entry.id, self.index):
                    self._ready.append(_Job(backlog, entry, None, entry.attempts))

    async def _send(self, job: _Job) -> None:
        started = self._loop.time()
        progress_callback.set(self._moved_along)
        try:
            attempt = await self._attempt(job)
        except STORAGE_ERRORS:
            attempt = Attempt(_UNREADABLE)
        del self._in_flight[job]
        self._bytes_in_flight -= job.entry.size
        job.payload = None
        if attempt is None:
            job.times_blocked += 1
            self._wait(job, min(0.005 * job.times_blocked**2, 1.0))
        else:
            job.attempts += 1
            self._conclude(job, attempt, started)
        self.advance()

    def _moved_along(self) -> None:
        if self.error is None:  # Or a link that breaks half-way each time would keep the router open for ever.
            self._moved_at = self._loop.time()
            self._on_progress()

    async def _attempt(self, job: _Job) -> Attempt | None:
        """None if the payload must wait for others."""
        backlog, entry = job.backlog, job.entry
        blocked = entry.needs is not None and await backlog.run(backlog.file.any_pending, self.index, entry.needs)
        if blocked:
            return None
        payload = job.payload or await backlog.run(backlog.file.load, entry.id)
        return (
            (await self.outlet.write(payload) if payload.kind in self.outlet.kinds else Attempt())
            if payload
            else Attempt(_DAMAGED)
        )

    def _conclude(self, job: _Job, attempt: Attempt, started: float) -> None:
        state: State = "delivered" if attempt.failure is None else "dead" if attempt.is_final else "pending"
        job.backlog.record(
            job.entry, self.index, self.name, Outcome(state, job.attempts, attempt.failure, attempt.notes)
        )
        if state == "pending":
            self._back_off(job, attempt, started)
            return
        if attempt.failure:
            logs.warn("a payload is kept as a dead letter; see `evalsinks outbox ls`", **self._described(attempt))
        elif self.on_delivered:
            self.on_delivered(self.name, job.entry.stamp)
        self.delivered += state == "delivered"
        self.error, self.stalled, self._moved_at = None, False, self._loop.time()
        self._failures, self._paused_until, self._last_failure = 0, 0.0, (0.0, None)
        self._width = min(self._width + 1, self._policy.concurrency)
        self._on_progress()

    def _back_off(self, job: _Job, attempt: Attempt, started: float) -> None:
        now, (failed_at, failed_job) = self._loop.time(), self._last_failure
        if started >= failed_at:  # Attempts that were under way together count as one failure.
            self._failures += 1
            if self._failures == 3:
                logs.warn("a sink is failing, and will be retried", **self._described(attempt))
        # One payload that keeps failing may be at fault itself, so only a second one holds up the whole lane.
        if failed_job not in (None, job):
            self._paused_until = now + min(back_off(self._failures), self._longest_pause)
        self._asked_to_wait_until = max(self._asked_to_wait_until, now + attempt.retry_after)
        self.error, self._last_failure, self._width = attempt.failure, (now, job), 1
        self.retried += 1
        self._wait(job, min(back_off(job.attempts), self._longest_pause))

    def _described(self, attempt: Attempt) -> dict[str, str]:
        return {"sink": self.name, "error": str(attempt.failure)}

    def _wait(self, job: _Job, seconds: float) -> None:
        if len(self._waiting) < _MAX_WAITING:
            heapq.heappush(self._waiting, (self._loop.time() + seconds, next(self._order), job))
        else:  # It is still pending on disk, and is read again once the lane has been through the rest.
            self._rewinds[job.backlog] = min(self._rewinds.get(job.backlog, job.entry.id), job.entry.id - 1)

    def park(self) -> None:
        """Never send anything. Payloads for this sink are still kept."""
        self.is_stopped = self.stalled = True

    def hurry(self, longest_pause: float) -> None:
        """For closing, when a long back-off would use up the time left. `Retry-After` still holds."""
        self._longest_pause = longest_pause
        self._paused_until = self._gathering_until = 0.0
        self._waiting = sorted((0.0, order, job) for _, order, job in self._waiting)
        self.advance()

    async def stop(self) -> None:
        self.is_stopped = True
        if self._timer:
            self._timer.cancel()
        tasks = [*self._in_flight.values(), *filter(None, [self._reading])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._in_flight.clear()
        await self.outlet.close()
