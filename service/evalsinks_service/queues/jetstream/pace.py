"""How many writes a worker has under way to one sink. While the sink fails, that is one at a time, with pauses."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from evalsinks.delivery.retry import Attempt
from evalsinks.delivery.settings import back_off

_LONGEST_PROBE_PAUSE = 2.0  # Short, so that a few payloads which always fail cannot use up all the probes.
_MAX_BYTES_IN_FLIGHT = 64 << 20


class Pace:
    def __init__(self, concurrency: int) -> None:
        self.width = self._widest = concurrency
        self.failures = 0
        """In a row."""
        self.clock = asyncio.get_running_loop().time
        self._waiting: deque[tuple[asyncio.Future[None], int]] = deque()
        self._writing = self._bytes = 0
        self._failed_at = self._paused_until = 0.0

    @property
    def pause(self) -> float:
        return self._paused_until - self.clock()

    @asynccontextmanager
    async def slot(self, size: int) -> AsyncIterator[None]:
        """A turn to write this many bytes. Turns come in the order in which they were asked for."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((turn, size))
        self._give_turns()
        try:
            await turn
            if (pause := self.pause) > 0:
                await asyncio.sleep(pause)
            yield
        finally:
            if not turn.cancelled():
                self._writing, self._bytes = self._writing - 1, self._bytes - size
                self._give_turns()

    def _give_turns(self) -> None:
        while self._waiting and self._writing < self.width and self._bytes < _MAX_BYTES_IN_FLIGHT:
            turn, size = self._waiting.popleft()
            if not turn.cancelled():
                self._writing, self._bytes = self._writing + 1, self._bytes + size
                turn.set_result(None)

    def note(self, attempt: Attempt, started: float) -> None:
        if attempt.is_final:
            self.failures, self.width = 0, min(self.width + 1, self._widest)
            return
        now = self.clock()
        self.failures += started >= self._failed_at  # Attempts that were under way together count as one failure.
        pause = max(min(back_off(self.failures), _LONGEST_PROBE_PAUSE), attempt.retry_after)
        self.width, self._failed_at, self._paused_until = 1, now, max(self._paused_until, now + pause)
