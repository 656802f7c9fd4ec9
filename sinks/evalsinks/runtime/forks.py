"""What happens around a fork: the gate that it waits at, and what the child resets or abandons."""

import logging  # noqa: F401  # Its fork hook takes a lock that late imports need. Registered first, it runs last.
import os
import threading
from collections.abc import Callable
from contextlib import ContextDecorator
from weakref import WeakSet

_resets: list[Callable[[], None]] = []
_parent_only: WeakSet[object] = WeakSet()


class _ForkGate(ContextDecorator):
    """Held around a lock, a database or a late import. A fork waits, so the child never copies one in mid-change.

    There is one gate: with two, a fork could hold one while it waits for the other.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # Used directly where it can be, since a condition is several times slower.
        self._vacated = threading.Condition(self._lock)
        self._users = self._forks = 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._forks:
                self._vacated.notify_all()

    def shut(self) -> None:
        self._lock.acquire()
        self._forks += 1
        self._vacated.wait_for(lambda: not self._users, timeout=30)

    def reopen(self) -> None:
        self._forks -= 1
        self._lock.release()


fork_gate = _ForkGate()


def in_forked_child(reset: Callable[[], None]) -> Callable[[], None]:
    """Decorates a function that is to run in each forked child."""
    _resets.append(reset)
    return reset


def abandon_in_children(owner: object) -> None:
    """Never finalise this in a forked child: closing its loop or connections would edit the parent's poll set."""
    _parent_only.add(owner)


def never_finalise(inherited: object) -> None:
    """Keep an object alive, even when the interpreter exits."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _start_child() -> None:
    fork_gate.reset()
    if _parent_only:
        never_finalise(list(_parent_only))
        _parent_only.clear()
    for reset in _resets:
        reset()


if hasattr(os, "register_at_fork"):  # Not on Windows.
    os.register_at_fork(before=fork_gate.shut, after_in_parent=fork_gate.reopen, after_in_child=_start_child)
