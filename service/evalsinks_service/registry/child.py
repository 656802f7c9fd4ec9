"""The process in which a job runs. It reads a `Task` from standard input, and writes an `Answer`."""

import os
import random
import re
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from evalsinks import Redactor, ReportError, SettingsError
from evalsinks.api.settings import RedactionSettings
from evalsinks_service.registry import code
from evalsinks_service.registry.model import Data, Use

OUT_OF_MEMORY = "The job needed more memory than service.registry.job_memory_bytes allows."


class Table(Struct, frozen=True, forbid_unknown_fields=True):
    """A file of data. The suffix of its name tells its format. In JSON, `content` is base64."""

    name: str
    content: bytes


class Part(Struct, frozen=True):
    use: Use
    source: str
    resources: dict[str, str]
    metadata: dict[str, str]


class Task(Struct, frozen=True):
    """`data` has the sources of the subject, and then those of each challenger."""

    title: str
    description: str
    parts: list[Part]
    data: list[list[str | Table]]
    options: dict[str, Any]
    redaction: RedactionSettings


class Answer(Struct, frozen=True):
    error: str = ""
    data: list[Data] = []
    numbers: Any = None
    document: Any = None


def _path(source: str | Table, folder: Path) -> str:
    """Where the system allows it, raw text stays in memory, behind a name."""
    if isinstance(source, str):
        return source
    folder.mkdir()
    path = folder / source.name
    if hasattr(os, "memfd_create"):
        path.symlink_to(f"/proc/self/fd/{os.memfd_create('table')}")
    path.write_bytes(source.content)
    return str(path)


def _run(task: Task) -> Answer:
    import numpy as np

    from evalsinks.analytics import DashboardDefinition, Entry, load_data, make_dashboard
    from evalsinks.analytics.schema import Metadata
    from evalsinks.integrations.importers import ImportOptions

    random.seed(0)
    np.random.seed(0)
    redactor, entries = Redactor(**msgspec.structs.asdict(task.redaction)), []
    for part in task.parts:
        report, use = code.load(part.use.report, part.source, part.resources), part.use
        report.metadata = Metadata(**part.metadata)
        entries.append(Entry(use.report, report, use.title, use.parameters, use.columns))
    definition, options = DashboardDefinition(entries, task.title, task.description), ImportOptions(**task.options)
    paths = [[_path(each, Path(f"data-{n}-{m}")) for m, each in enumerate(given)] for n, given in enumerate(task.data)]
    sets = [load_data(*each, needs=definition.needs, options=options, redactor=redactor) for each in paths]
    data = [Data(each.name, each.digest(), [run.id for run in each.runs]) for each in sets]
    dashboard = make_dashboard(definition, sets[0], sets[1:], redactor=redactor)
    starved = any("MemoryError" in error or "OutOfMemory" in error for error in dashboard.errors)
    errors = [OUT_OF_MEMORY] * starved + dashboard.errors
    return Answer(_for_the_user("\n".join(errors)), data, dashboard.numbers(), dashboard.document())


def _for_the_user(error: str) -> str:
    """They know a table by its own name, and a job has no option to show content."""
    return re.sub(r"\bdata-\d+-\d+/", "", error).replace("--show-content", "`evalsinks report run --show-content`")


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    parent, seconds, memory = map(int, sys.argv[1:])
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    signal.alarm(seconds)  # For code that never lets that thread run.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold the data.
    with suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    with os.fdopen(os.dup(1), "wb") as out:
        os.dup2(2, 1)  # What a definition prints is dropped, since it could be content.
        try:
            answer = _run(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Task))
        except (SettingsError, ReportError) as error:
            answer = Answer(_for_the_user(str(error)))
        except Exception as error:
            kind = type(error).__name__
            answer = Answer(OUT_OF_MEMORY if "Memory" in kind else f"The job was stopped by {kind}.")
        out.write(msgspec.json.encode(answer))
    os._exit(0)  # A thread that a definition left behind must not hold the job up.


if __name__ == "__main__":
    main()
