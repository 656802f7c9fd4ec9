"""The gate that a fork waits at. There is one: with two, a fork could hold one while it waits for the other."""

import logging  # noqa: F401  # Its fork hook takes a lock that late imports need. Registered first, it runs last.
import os
import threading
from contextlib import ContextDecorator


class _ForkGate(ContextDecorator):
    """Held around a lock, a database or a late import. A fork waits, so the child never copies one in mid-change."""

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
os.register_at_fork(before=fork_gate.shut, after_in_parent=fork_gate.reopen, after_in_child=fork_gate.reset)


def keep_for_ever(inherited: object) -> None:
    """In a forked child, stop the parent's object from being finalised, even when the interpreter exits."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
