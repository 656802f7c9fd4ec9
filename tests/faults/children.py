"""Real processes for the fault suite. They fork from a server that has done the imports, so each starts at once."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]

_PRELUDE = """
import os, sys
from evalsinks import *
from evalsinks.testing import *
from tests.support.reports import sample
"""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.faults.kills", "evalsinks.destinations.s3.writer"])


def _enter(environment, function, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


@contextmanager
def child(function, *arguments):
    """Runs `function(tell, *arguments)`. Yields the process, and the pipe on which what it tells arrives."""
    heard, tell = _context.Pipe(duplex=False)
    process = _context.Process(target=_enter, args=(dict(os.environ), function, tell.send, *arguments))
    process.start()
    tell.close()
    try:
        yield process, heard
    finally:
        process.kill()
        process.join()
        heard.close()


def crash():
    """End as a power cut would, with no chance to finish anything."""
    os.kill(os.getpid(), signal.SIGKILL)


def messages(heard):
    """Until the child has ended."""
    while heard.poll(120):
        try:
            yield heard.recv()
        except EOFError:
            return
    raise TimeoutError("the child went quiet")


def script(source, *arguments):
    """Run a whole program, for what happens as the interpreter exits."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", _PRELUDE + textwrap.dedent(source)]
    return subprocess.run(
        [*command, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, timeout=120, check=False
    )
