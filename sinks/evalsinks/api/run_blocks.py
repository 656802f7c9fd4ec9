"""What `run` and `join` return: a block that opens a run, and ends it by how the block is left."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from evalsinks.delivery.runs.run import Run
from evalsinks.report.runs import RunStatus


def status_after(error: BaseException | None) -> RunStatus:
    return "completed" if error is None else "failed" if isinstance(error, Exception) else "cancelled"


def shielded() -> AbstractContextManager[object]:
    """A cancelled anyio scope would cancel every `await` of a clean-up. A program without anyio need not load it."""
    if "anyio" not in sys.modules:
        return nullcontext()
    import anyio

    return anyio.CancelScope(shield=True)


class Unopened:
    """Says how to open a run, to someone who uses the block as if it were the run."""

    _usage = "async with router.run(...) as run"

    if not TYPE_CHECKING:  # Or a type checker would allow these mistakes.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a run has no `{name}` until it is opened with `{self._usage}`")

        def _refuse(self, *_: object) -> NoReturn:
            raise TypeError(f"a run is opened with `{self._usage}`")

        __await__ = __enter__ = __exit__ = __aenter__ = __aexit__ = _refuse


class RunBlock(Unopened, AbstractAsyncContextManager[Run]):
    def __init__(self, open: Callable[[], Awaitable[Run]], end: Callable[[Run, RunStatus], asyncio.Task[None]]) -> None:
        self._open, self._end = open, end

    async def __aenter__(self) -> Run:
        self._run = await self._open()
        return self._run

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        ending = self._end(self._run, status_after(error))
        with shielded():
            await asyncio.wait([ending])
        if error is None:
            ending.result()
