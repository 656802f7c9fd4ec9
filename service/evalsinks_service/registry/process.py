"""A job's process, as its parent sees it."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Pipe

import msgspec

from evalsinks_service.registry import remote_scrubber
from evalsinks_service.registry.database import Registry
from evalsinks_service.registry.protocol import JobResult, JobSpec, Question

_INHERITED = ("PATH", "LANG", "LC_ALL", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
# Hash randomisation and multi-threaded sums would make results differ between runs.
_FIXED = {"PYTHONHASHSEED": "0", "TZ": "UTC", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_MESSAGES: "msgspec.msgpack.Decoder[Question | JobResult]" = msgspec.msgpack.Decoder(Question | JobResult)


class Process:
    """A child process for one job. Imports are most of a small job's time, so it can be started in advance."""

    def __init__(self, db: Registry) -> None:
        self._db, self._limits = db, db.settings.service.registry
        arguments = os.getpid(), int(self._limits.job_seconds) + 5, self._limits.job_memory_bytes
        self._connection, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child", *map(str, arguments)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,  # What a definition prints could be content.
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={name: os.environ[name] for name in _INHERITED if name in os.environ} | _FIXED,
                start_new_session=True,
            )

    @property
    def is_waiting(self) -> bool:
        """Whether the idle child is alive. It sends nothing before its job, so a readable pipe means EOF."""
        return not self._connection.poll()

    def answer(self, task: JobSpec) -> JobResult:
        """Block until the task is done, or out of time."""
        late = threading.Event()

        def give_up() -> None:
            late.set()
            self._kill()

        timer = threading.Timer(self._limits.job_seconds, give_up)
        timer.daemon = True
        timer.start()
        try:
            with suppress(EOFError, OSError, msgspec.DecodeError):
                return self._converse(task)
        finally:
            timer.cancel()
            timer.join()
            self.close()
        if late.is_set():
            return JobResult(f"The job took longer than service.registry.job_seconds allows ({timer.interval:g}).")
        return JobResult(
            f"The job's process ended with status {self._child.returncode}. It may have run out of memory."
        )

    def _converse(self, task: JobSpec) -> JobResult:
        said: object = task
        while True:
            self._connection.send_bytes(msgspec.msgpack.encode(said))
            if isinstance(heard := _MESSAGES.decode(self._connection.recv_bytes()), JobResult):
                return heard
            said = remote_scrubber.reply(self._db.redactor, self._db.settings.redaction.literals, heard)

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def close(self) -> None:
        if not self._connection.closed:
            self._kill()
            self._connection.close()
            self._child.wait()
