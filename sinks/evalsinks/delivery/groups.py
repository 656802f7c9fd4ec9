"""The state folder's layout. Files are grouped by their set of sinks, so a payload goes only where it was addressed.

outbox/<group>/sinks.json       the sinks, free of credentials
outbox/<group>/<writer>.db      one process's payloads
outbox/<group>/runs/<hash>.db   one live run's samples
outbox/<group>/events/*.spool   events that will be one object
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from evalsinks.delivery.addresses import SinkAddress, replaced_keys, warn_of_other_keys
from evalsinks.delivery.storage.locks import holder, lock_path
from evalsinks.redaction import stamps
from evalsinks.state import write_once


class SinkGroup:
    def __init__(self, folder: Path, addresses: Sequence[SinkAddress]) -> None:
        self.folder = folder
        self.runs = folder / "runs"
        self.events = folder / "events"
        self.addresses = addresses
        self._clock = folder.parent / "stamp"

    @classmethod
    def of(cls, state_dir: Path, sinks: Sequence[tuple[str, SinkAddress]]) -> "SinkGroup":
        """`sinks` pairs each one's identity with its address, in the order of the identities. It may block."""
        identities = "\0".join(identity for identity, _ in sinks).encode(errors="surrogatepass")
        folder = state_dir / "outbox" / hashlib.sha256(identities).hexdigest()[:20]
        group = cls(folder, [address for _, address in sinks])
        if any(address.account for address in group.addresses):
            for _, other in all_groups(state_dir):
                setting = other and other.folder != folder and replaced_keys(other.addresses, group.addresses)
                if other and setting and other.is_waiting():
                    warn_of_other_keys(setting)
        return group

    def work(self) -> list[Path]:
        """The outbox files, the events, and the runs that have not been published."""
        return [*self.outbox_files(), *self.spools(), *(run for run in self.journals() if not ended_mark(run).exists())]

    def is_waiting(self) -> bool:
        """Whether it has work that no process is doing."""
        return any(not holder(lock_path(path)) for path in self.work())

    def create(self) -> None:
        described = self.folder / "sinks.json"
        if _addresses_in(write_once(described, msgspec.json.encode(self.addresses))) is None:
            described.unlink(missing_ok=True)
            write_once(described, msgspec.json.encode(self.addresses))
        write_once(self._clock, b"")

    def outbox_files(self) -> list[Path]:
        return _files(self.folder)

    def journals(self) -> list[Path]:
        return _files(self.runs)

    def spools(self) -> list[Path]:
        return _files(self.events, ".spool")

    def journal(self, run_id: str, writer: str = "") -> Path:
        return self.runs / f"{hashlib.sha256(run_id.encode()).hexdigest()[:32]}{writer and '-'}{writer}.db"

    def others_with_run(self, run_id: str) -> list["SinkGroup"]:
        """The groups with other sinks in which a run with this id is unfinished."""
        holding = {path.parents[1] for path in self.folder.parent.glob(f"*/runs/{self.journal(run_id).name}")}
        holding.discard(self.folder)
        return (
            [group for folder, group in all_groups(self.folder.parents[1]) if group and folder in holding]
            if holding
            else []
        )

    def recall_stamp(self) -> None:
        with suppress(OSError):
            stamps.observe(self._clock.stat().st_mtime_ns)

    def remember_stamp(self, stamp: int) -> None:
        """So that the next process stays above it, even if the clock steps back."""
        with suppress(OSError):
            stamp = min(stamp, stamps.next_stamp())  # Another machine's clock must not become ours.
            if stamp > self._clock.stat().st_mtime_ns:
                os.utime(self._clock, ns=(stamp, stamp))


def ended_mark(journal: Path) -> Path:
    """Beside the journal of a run that has been published, and is kept only so that it can be resumed."""
    return journal.with_suffix(".ended")


def all_groups(state_dir: Path) -> Iterator[tuple[Path, SinkGroup | None]]:
    """Each group's folder, with None if its `sinks.json` cannot be read."""
    for folder in sorted(state_dir.glob("outbox/*/")):
        addresses = None
        with suppress(OSError):
            addresses = _addresses_in((folder / "sinks.json").read_bytes())
        yield folder, SinkGroup(folder, addresses) if addresses else None


def _addresses_in(described: bytes) -> list[SinkAddress] | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(described, type=list[SinkAddress])
    return None


def _files(folder: Path, suffix: str = ".db") -> list[Path]:
    """A lock left without its file is listed too, so that it gets cleared away."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted({folder / (name.rpartition(".")[0] + suffix) for name in names if name.endswith((suffix, ".lock"))})
