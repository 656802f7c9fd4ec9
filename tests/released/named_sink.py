"""A folder sink that is known by a name instead of its path, so that a backlog addressed to it can move.

Its name and URL are part of the fixtures. `named://NAME` writes to the folder NAME under `$NAMED_SINKS`.
"""

import asyncio
import json
import os
from contextlib import AsyncExitStack
from pathlib import Path

from evalsinks import FileSink, SinkError


class NamedSink:
    def __init__(self, root, name, url=None):
        self.name, self.url, self.folder = name, url, Path(root) / name
        self._files, self._stack = FileSink(self.folder), AsyncExitStack()
        self._faults, self._log = self.folder.with_suffix(".faults"), self.folder.with_suffix(".log")
        self.read, self.list = self._files.read, self._files.list

    async def __aenter__(self):
        if hasattr(self._files, "__aenter__"):
            await self._stack.enter_async_context(self._files)
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def write(self, payload):
        fault = await asyncio.to_thread(self._fault_for, payload.key)
        if fault == "slow":
            await asyncio.sleep(0.5)
        elif fault:
            raise SinkError(fault)
        notes = await self._files.write(payload)
        await asyncio.to_thread(self._record, payload.key)
        return notes

    def set_faults(self, faults):
        """Maps a prefix of keys to `slow` or a kind of `SinkError`. It applies in every process."""
        self._faults.with_suffix(".new").write_text(json.dumps(faults))
        self._faults.with_suffix(".new").replace(self._faults)

    @property
    def written(self):
        """The key of each successful write, in order."""
        return self._log.read_text().splitlines() if self._log.exists() else []

    def _fault_for(self, key):
        faults = json.loads(self._faults.read_text()) if self._faults.exists() else {}
        return next((fault for prefix, fault in faults.items() if key.startswith(prefix)), None)

    def _record(self, key):
        with self._log.open("a") as log:
            log.write(f"{key}\n")


def from_url(url):
    return NamedSink(os.environ["NAMED_SINKS"], url.removeprefix("named://"), url)


def library_sinks(root):
    """One sink with a URL and one without, whose names sort the other way from their identities."""
    return NamedSink(root, "archive", "named://archive"), NamedSink(root, "local")


def scheme_environment(root):
    """The variables that give a child process the scheme, through an installed package's entry point."""
    package = Path(root) / "site/named_sink-1.dist-info"
    package.mkdir(parents=True, exist_ok=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: named-sink\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[evalsinks.sinks]\nnamed = {__name__}:from_url\n")
    path = [os.environ.get("PYTHONPATH"), str(package.parent), str(Path(__file__).parents[2])]
    return {"NAMED_SINKS": str(root), "PYTHONPATH": os.pathsep.join(filter(None, path))}
