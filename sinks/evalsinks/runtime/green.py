"""Working under gevent or eventlet, which make every thread a greenlet of the main one."""

import _thread
import asyncio
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType
from typing import Any

_own_loops: dict[object, asyncio.AbstractEventLoop | None] = {}
"""The greenlets that have a running loop to themselves, each with that loop while it is switched out."""
_shared_loop: list[asyncio.AbstractEventLoop | None] = [None]
_earlier_tracers: list[Any] = []


def is_green() -> bool:
    return "greenlet" in sys.modules and not isinstance(_thread.start_new_thread, BuiltinFunctionType)


def stop_if_forked(pid: int) -> None:
    """Unlike a thread, a greenlet survives a fork. In the child it must do nothing more, and that includes ending."""
    if pid != os.getpid():
        threading.Event().wait()


@contextmanager
def own_running_loop() -> Iterator[None]:
    """Within this, the caller has a running event loop of its own, as a real thread would.

    asyncio keeps one for each OS thread, so ours would make the program's `asyncio.run` fail, and the reverse.
    """
    if not is_green():
        yield
        return
    greenlet = sys.modules["greenlet"]
    if not _earlier_tracers:
        _earlier_tracers.append(greenlet.settrace(_swap_loops))
    _shared_loop[0], _own_loops[greenlet.getcurrent()] = asyncio._get_running_loop(), None
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        del _own_loops[greenlet.getcurrent()]
        asyncio._set_running_loop(_shared_loop[0])


def _swap_loops(event: str, greenlets: tuple[object, object]) -> None:
    origin, target = greenlets
    if origin in _own_loops:
        _own_loops[origin] = asyncio._get_running_loop()
    else:
        _shared_loop[0] = asyncio._get_running_loop()
    asyncio._set_running_loop(_own_loops.get(target, _shared_loop[0]))
    if _earlier_tracers[0]:
        _earlier_tracers[0](event, greenlets)
