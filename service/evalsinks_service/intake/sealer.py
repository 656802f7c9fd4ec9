"""Decoding and sealing a body where that holds up nobody else.

msgspec keeps the interpreter's lock while it decodes, and an invalid document can take a hundred times its size in
memory to explain. So a large body goes to a child process, which has limits on both time and memory.
"""

import asyncio
import gc
import resource
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import anyio
import anyio.to_process
import msgspec

from evalsinks import RedactionError, Redactor, ReportError
from evalsinks.redaction.scrubbing import remember_secret
from evalsinks.redaction.scrubbing.known import remembered_secrets
from evalsinks.report.errors import TooLargeError
from evalsinks.runtime.threads import Threads
from evalsinks_service.queues.base import QueueError
from evalsinks_service.settings import ServiceConfig

P = ParamSpec("P")
T = TypeVar("T")

_INLINE_BYTES = 32 << 10
_THREAD_BYTES = 512 << 10
_CHILDREN = 2
_TOO_COSTLY = "the document takes too much {} to decode; check that it is valid, or send it in smaller pieces"


class Sealer:
    def __init__(self, redactor: Redactor, settings: ServiceConfig, state_dir: Path) -> None:
        self.redactor = redactor
        self._recipe = msgspec.json.encode(ServiceConfig(redaction=settings.redaction)), state_dir
        self._limits = settings.service.limits
        self._thread = Threads(1)
        self._children = asyncio.Semaphore(_CHILDREN)

    async def run(
        self, seal: Callable[Concatenate[Redactor, bytes, P], T], body: bytes, /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """`seal(redactor, body, ...)`, which must be a module's own function."""
        if len(body) <= _INLINE_BYTES:
            return seal(self.redactor, body, *args, **kwargs)
        if len(body) <= _THREAD_BYTES:
            return await self._thread.run(seal, self.redactor, body, *args, **kwargs)
        setup = (*self._recipe, remembered_secrets(), self._limits.decode_memory_bytes)
        async with self._children:
            with anyio.move_on_after(self._limits.decode_timeout):
                try:
                    return await anyio.to_process.run_sync(_in_child, setup, seal, body, args, kwargs, cancellable=True)
                except (anyio.BrokenWorkerProcess, OSError):
                    raise QueueError("The process that decodes large bodies stopped.") from None
        raise TooLargeError(_TOO_COSTLY.format("time"))


@lru_cache(maxsize=1)
def _redactor(settings: bytes, state_dir: Path) -> Redactor:
    return msgspec.json.decode(settings, type=ServiceConfig).redactor(state_dir)


def _in_child(
    setup: tuple[bytes, Path, Sequence[str], int],
    seal: Callable[..., T],
    body: bytes,
    args: Sequence[object],
    kwargs: dict[str, object],
) -> T:
    settings, state_dir, secrets, max_memory = setup
    gc.set_threshold(100_000)  # What is decoded has no cycles, so walking it again and again finds nothing.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides when to stop.
    with suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (max_memory, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    for secret in secrets:
        remember_secret(secret)
    try:
        return seal(_redactor(settings, state_dir), body, *args, **kwargs)
    except (ReportError, RedactionError) as error:
        failure = error.with_traceback(None)  # Its frames hold all that was decoded.
    except MemoryError:
        failure = TooLargeError(_TOO_COSTLY.format("memory"))
    raise failure
