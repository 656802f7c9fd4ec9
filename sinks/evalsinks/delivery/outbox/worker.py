"""One sink's way through its queues: take a payload, write it, record the outcome, back off."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

import anyio

from evalsinks.delivery.guard import GuardedSink
from evalsinks.delivery.outbox.file import OutboxRecord
from evalsinks.delivery.outbox.segment import Segment
from evalsinks.delivery.outbox.stats import QueueStats
from evalsinks.delivery.outcomes import Delivery, Failure, Outcome
from evalsinks.delivery.retry import Attempt, RetryPolicy
from evalsinks.delivery.sink import Store, on_progress
from evalsinks.delivery.storage.disk import STORAGE_ERRORS
from evalsinks.redaction import stamps
from evalsinks.redaction.payload import Payload
from evalsinks.redaction.runs import MERGE
from evalsinks.runtime import logs
from evalsinks.runtime.batching import BatchWindow
from evalsinks.runtime.tasks import Notifier, Supervisor, report_fault
from evalsinks.runtime.threads import Threads

# Whatever does not fit these bounds stays on disk, and is read when its turn comes.
_MAX_READY = 1024
_MAX_READY_BYTES = 16 << 20
_PAGE = 256
_QUIET_SECONDS = 0.5
# In a stream of small payloads, starting several together lets a sink share its requests, and takes half the CPU.
_GATHER_SECONDS = 0.04
_GATHER_BYTES = 256 << 10

_DAMAGED = Failure("damaged", "The stored copy is damaged, so it was not sent. Send the original again.")
_UNREADABLE = Failure("unavailable", "The outbox could not be used. Check the state folder's disk.")
_FAULT = Failure("internal", "evalsinks met a fault of its own. Its log says where.")

Merge = Callable[[GuardedSink, Payload, Segment, Delivery | None], Awaitable[Attempt | None]]
"""Carries out a merge task of this segment at this store. None means that it is too early."""


@dataclass(slots=True, eq=False)
class _Queue:
    """What one segment holds for this sink. Records that fail stay on disk, and are read again in passes."""

    segment: Segment
    position: int
    taken_to: int = 0
    """The last id that has been taken for its first attempt."""
    pass_at: int | None = None
    """How far the present pass has come."""
    left: tuple[int, ...] = ()
    """The id and stamp of the first record that is left for the next pass."""
    next_pass_due: float = math.inf
    has_left_any: bool = False

    @property
    def stats(self) -> QueueStats:
        return self.segment.stats[self.position]

    def leave(self, record: OutboxRecord, due: float) -> None:
        self.left = min(filter(None, [self.left, (record.id, record.stamp)]))
        self.next_pass_due, self.has_left_any = min(self.next_pass_due, due), True


@dataclass(slots=True)
class _Job:
    queue: _Queue
    record: OutboxRecord
    payload: Payload | None = None

    @property
    def key(self) -> tuple[_Queue, int]:
        return self.queue, self.record.id


class SinkWorker:
    """Sends one sink what the segments that it follows hold for it. `progress` is notified as payloads get there."""

    def __init__(self, sink: GuardedSink, concurrency: int, progress: Notifier, merge: Merge) -> None:
        self.sink, self.name = sink, sink.name
        is_whole_store = isinstance(sink.sink, Store) and {"report", "samples", "run"} <= sink.kinds
        self.kinds = sink.kinds | {MERGE} if is_whole_store else sink.kinds
        self.retry = RetryPolicy(concurrency)
        self.delivered = self.retried = 0
        self.stalled = False
        """Whether a caller has already waited for this sink in vain."""
        self.progressed_at = -math.inf
        self.on_delivered: Callable[[str, int], None] | None = None
        """Given the sink's name and the stamp of each payload delivered."""
        self._progress, self._merge, self._changed = progress, merge, Notifier()
        self._queues: dict[tuple[Segment, int], _Queue] = {}
        self._untried: deque[_Job] = deque()
        self._tried: deque[_Job] = deque()
        self._in_flight: dict[tuple[_Queue, int], _Job] = {}
        self._idle_senders: list[asyncio.Future[_Job]] = []
        self._untried_bytes = self._bytes_in_flight = 0
        self._gathering = BatchWindow(max_age=_GATHER_SECONDS, max_items=concurrency, max_bytes=_GATHER_BYTES)
        self._offered_at = self._busy_since = -math.inf

    async def run(self, tasks: Supervisor) -> None:
        self.sink.open()
        while True:
            job = await self._take()
            if not self._in_flight:
                self._busy_since = time.monotonic()
            self._in_flight[job.key] = job
            self._bytes_in_flight += job.record.size
            if self._idle_senders and not self._idle_senders[-1].done():
                self._idle_senders.pop().set_result(job)
            else:
                tasks.start_soon(self._send, job)

    async def _send(self, job: _Job) -> None:
        """One of the tasks that write. It stays for later jobs, since starting a task costs more than a small write."""
        on_progress.set(self._moved_along)
        while True:
            await self._deliver(job)
            self._idle_senders.append(next_job := asyncio.get_running_loop().create_future())
            del job  # With its payload.
            job = await next_job

    async def _take(self) -> _Job:
        while True:
            now, wait = time.monotonic(), None
            if self.retry.has_room(len(self._in_flight), self._bytes_in_flight):
                wait = max(self.retry.pause(now), self._gathering.seconds_left or 0)
            if wait == 0:
                self._gathering.reset()
                if await self._read_ahead(now):
                    continue
                # While the sink fails, untried payloads go first: the fault may lie with those already tried.
                if self._tried and not (self.retry.error and self._untried):
                    return self._tried.popleft()
                if self._untried:
                    job = self._untried.popleft()
                    self._untried_bytes -= job.record.size if job.payload else 0
                    return job
                due = min((queue.next_pass_due for queue in self._queues.values()), default=math.inf)
                wait = None if due == math.inf else due - now
            await self._changed.wait(wait)

    async def _read_ahead(self, now: float) -> bool:
        """Read a page of records from disk, if one is wanted. Returns whether it waited for that."""
        for queue in self._queues.values():
            if not self._untried and queue.taken_to < queue.segment.last_id:
                queue.taken_to = await self._read(queue, queue.taken_to, queue.segment.last_id, self._untried)
                return True
        if self._tried or not any(queue.has_left_any for queue in self._queues.values()):
            return False
        # The pass under way ends first, or a payload that always fails could keep others from their turn.
        waiting = min(
            self._queues.values(), key=lambda queue: (queue.pass_at is None, queue.next_pass_due), default=None
        )
        if waiting is None or (waiting.pass_at is None and waiting.next_pass_due > now):
            return False
        if waiting.pass_at is None:
            waiting.pass_at, waiting.left, waiting.next_pass_due = waiting.left[0] - 1, (), math.inf
        reached = await self._read(waiting, waiting.pass_at, end := waiting.taken_to, self._tried)
        waiting.pass_at = reached if reached < end else None
        return True

    async def _read(self, queue: _Queue, after: int, up_to: int, into: deque[_Job]) -> int:
        """Returns the id up to which it has read."""
        segment, held = queue.segment, {job.record.id for job in self._jobs() if job.queue is queue}
        try:
            records = await segment.run(segment.file.pending, queue.position, after, up_to, _PAGE)
        except Exception as error:
            if not isinstance(error, STORAGE_ERRORS):
                report_fault("the outbox could not be read, and will be tried again", error)
            await anyio.sleep(0 if segment.is_closed else 1)
            return after
        into.extend(_Job(queue, record) for record in records if record.id not in held and not segment.is_closed)
        return records[-1].id if records else up_to

    async def _deliver(self, job: _Job) -> None:
        started, attempt = time.monotonic(), None
        try:
            if not await self._must_wait(job):
                attempt = await self._write(job)
                if attempt and attempt.failure and not logs.is_loaded():  # Or warning would stall the caller's loop.
                    await Threads().run(logs.logger)
        except STORAGE_ERRORS:
            attempt = Attempt(_UNREADABLE)
        except Exception as error:
            report_fault("a payload could not be sent, and will be tried again", error)
            attempt = Attempt(_FAULT)
        finally:
            del self._in_flight[job.key]
            self._bytes_in_flight -= job.record.size
            self._changed.notify()
        if not job.queue.segment.is_closed:  # Or it has been let go, and the record is still pending on disk.
            self._record(job, attempt, started)

    async def _must_wait(self, job: _Job) -> bool:
        """Whether the sink still lacks a payload that this one comes after."""
        queue, needs = job.queue, job.record.needs
        if not needs:
            return False
        await self._changed.until(lambda: not any((queue, id) in self._in_flight for id in needs))
        if not queue.has_left_any:
            return False
        pending = await queue.segment.run(queue.segment.file.pending, queue.position, min(needs) - 1, max(needs))
        return not {record.id for record in pending}.isdisjoint(needs)

    async def _write(self, job: _Job) -> Attempt | None:
        segment, id = job.queue.segment, job.record.id
        job.payload = payload = job.payload or await segment.run(segment.file.load, id)
        if payload and not stamps.is_plausible(payload.stamp):
            await segment.run(segment.file.mend_stamps)
            payload = await segment.run(segment.file.load, id)
        if payload is None:
            return Attempt(_DAMAGED)
        if payload.kind not in self.kinds:  # Whoever stored it did not have this sink to ask.
            return Attempt()
        if payload.kind == MERGE:
            return await self._merge(self.sink, payload, segment, segment.watchers.get(id))
        return await self.sink.write(payload)

    def _record(self, job: _Job, attempt: Attempt | None, started: float) -> None:
        queue, record, now = job.queue, job.record, time.monotonic()
        if attempt is None:  # It goes in the same pass as what it waits for.
            queue.leave(record, math.inf if queue.left else now + self.retry.delay(1))
            return
        outcome = Outcome(attempt.state, record.attempts + 1, attempt.failure, attempt.notes)
        queue.segment.record(record, queue.position, self.name, outcome)
        is_failing = self.retry.record(attempt, job.key, started, now)
        if not attempt.is_final:
            self.retried += 1
            queue.leave(record, now + self.retry.delay(outcome.attempts))
            self._progress.notify()
            if is_failing:
                logs.warn("a sink is failing, and will be retried", sink=self.name, error=str(attempt.failure))
            return
        self.stalled = False
        self._moved_along()
        if attempt.failure:
            message = "a payload is kept as a dead letter; see `evalsinks outbox ls`"
            logs.warn(message, sink=self.name, error=str(attempt.failure))
        elif job.payload and job.payload.kind in self.sink.kinds:
            self.delivered += 1
            if self.on_delivered:
                self.on_delivered(self.name, record.stamp)

    def _moved_along(self) -> None:
        if self.retry.error is None:  # Or a link that breaks half-way each time would keep the router open for ever.
            self.progressed_at = time.monotonic()
            self._progress.notify()

    def _jobs(self) -> Iterator[_Job]:
        yield from (*self._untried, *self._tried, *self._in_flight.values())

    def follow(self, segment: Segment, position: int) -> None:
        """Send what the segment holds at this position, from its start, also if it has been read before."""
        queue = self._queues.setdefault((segment, position), _Queue(segment, position))
        if queue.taken_to:
            queue.leave(OutboxRecord(1, 0, queue.stats.oldest_pending or 0), -math.inf)
        self._changed.notify()

    def unfollow(self, segment: Segment) -> None:
        self._queues = {key: queue for key, queue in self._queues.items() if queue.segment is not segment}
        for jobs in (self._untried, self._tried):
            kept = [job for job in jobs if job.queue.segment is not segment]
            jobs.clear()
            jobs.extend(kept)
        self._untried_bytes = sum(job.record.size for job in self._untried if job.payload)

    def offer(self, segment: Segment, position: int, record: OutboxRecord, payload: Payload | None) -> None:
        """Take a new record straight from memory, if this has kept up. With no payload, it is not for this sink."""
        queue = self._queues[segment, position]
        if queue.taken_to == record.id - 1 and len(self._untried) < _MAX_READY:
            queue.taken_to = record.id
            if payload is None:
                return
            now, is_gathering = time.monotonic(), self._gathering.seconds_left is not None
            if is_gathering or (not self._untried and now - self._offered_at < _GATHER_SECONDS / 4):
                self._gathering.add(record.size)
            fits = not self._untried or self._untried_bytes + record.size <= _MAX_READY_BYTES
            self._untried.append(_Job(queue, record, payload if fits else None))
            self._untried_bytes, self._offered_at = self._untried_bytes + record.size * fits, now
            if is_gathering and self._gathering.seconds_left:  # The loop is already waiting for just that.
                return
        self._changed.notify()

    def stop_gathering(self) -> None:
        if self._gathering.seconds_left:
            self._gathering.reset()
            self._changed.notify()

    def begin_shutdown(self, max_wait: float) -> None:
        self.retry.begin_shutdown(max_wait)
        self._gathering = BatchWindow(max_age=0)
        self.send_now()

    def send_now(self) -> None:
        self.retry.end_pause()
        self._gathering.reset()
        for queue in self._queues.values():
            queue.next_pass_due = -math.inf if queue.left else math.inf
        self._changed.notify()

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def is_sending(self, segment: Segment) -> bool:
        return any(queue.segment is segment for queue, _ in self._in_flight)

    @property
    def has_pending(self) -> bool:
        return any(queue.stats.pending for queue in self._queues.values())

    @property
    def is_down(self) -> bool:
        return self.retry.error is not None or self.stalled

    @property
    def is_behind(self) -> bool:
        """Down, or possibly hung: that takes a whole time limit to show as a failure."""
        quiet_for = time.monotonic() - max(self.progressed_at, self._busy_since)
        return self.is_down or (bool(self._in_flight) and quiet_for > _QUIET_SECONDS)

    def queue_stats(self) -> list[QueueStats]:
        """Records are taken in order, so a queue's oldest is one that is held or the first that is left for a pass."""
        for queue in self._queues.values():
            held = [job.record.stamp for job in self._jobs() if job.queue is queue]
            if queue.pass_at is None or held:
                queue.stats.oldest_pending = min([*held, *queue.left[1:]], default=queue.stats.oldest_pending)
        return [queue.stats for queue in self._queues.values()]
