"""The router behind the service, which takes payloads that are already sealed."""

import secrets
import sqlite3
import tempfile
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from evalsinks.api.router import Router
from evalsinks.delivery.backlog import Backlog
from evalsinks.delivery.database import STORAGE_ERRORS, peek_at, was_damaged
from evalsinks.delivery.outbox import Ticket
from evalsinks.delivery.outbox_file import RECEIPTS_FILE, dropped_mark
from evalsinks.delivery.outcomes import Delivery, Failure, Outcome, Receipt
from evalsinks.redaction.payload import Payload, require_payload
from evalsinks.state import SettingsError, write_once

_NEARLY_FULL = 0.9


class Place(NamedTuple):
    """A payload's file and row in the outbox. Unlike a `Delivery`, it outlives the process."""

    writer: str
    row: int


class Relay(Router):
    """Accepts only what it can make durable, and raises `OutboxFullError` otherwise."""

    async def outbox_id(self) -> str:
        """Stands for this state folder and set of sinks, to which a `Place` belongs. It is lost when they are."""
        group = self._open_outbox().group

        def read() -> str:
            group.create()
            return write_once(group.folder / RECEIPTS_FILE, secrets.token_bytes(16)).hex()

        try:
            return await self._threads.run(read)
        except OSError as error:
            raise SettingsError(f"the state folder cannot be used: {error.strerror}; see --state-dir") from None

    def on_delivered(self, observe: Callable[[str, int], None]) -> None:
        """Have `observe` called with the sink's name and the payload's stamp after each delivery."""
        for lane in self._open_outbox().lanes:
            lane.on_delivered = observe

    async def accept(self, payload: Payload, after: Sequence[Place] = ()) -> tuple[Place, Delivery]:
        require_payload(payload)
        outbox = self._open_outbox()
        own = outbox._disk
        tickets = [Ticket(own, place.row, True) for place in after if own and place.writer == _writer(own)]
        delivery = outbox.new_delivery()
        ticket = await outbox.accept(payload, delivery, after=tickets, durable_only=True)
        return Place(_writer(ticket.backlog), ticket.id), delivery

    async def receipt_at(self, place: Place) -> Receipt | None:
        """How things stand by the outbox's file, which keeps a row only for a sink that lacks the payload.

        None if a row is gone that may have been dropped, damaged or removed with its folder instead.
        """
        outbox = self._open_outbox()
        path, sinks = outbox.group.folder / f"{place.writer}.db", len(outbox.lanes)
        rows = f"id BETWEEN {place.row * sinks} AND {place.row * sinks + sinks - 1}"

        def read() -> list[tuple[int, int, int, bytes | None]]:
            try:
                return peek_at(path, f"SELECT sink, dead, attempts, error FROM deliveries WHERE {rows}")
            except sqlite3.Error:
                if path.exists():
                    raise OSError("the outbox cannot be read") from None
                return []  # A file is removed once it is empty.

        def may_have_lost() -> bool:
            return not path.with_name(RECEIPTS_FILE).exists() or dropped_mark(path).exists() or was_damaged(path)

        found = await self._threads.run(read)
        if len(found) < sinks and await self._threads.run(may_have_lost):
            return None
        outcomes = dict.fromkeys(outbox.stats(), Outcome("delivered"))
        for sink, dead, attempts, error in found:
            failure = msgspec.json.decode(error or b"null", type=Failure | None)
            outcomes[outbox.lanes[sink].name] = Outcome("dead" if dead else "pending", attempts, failure)
        return Receipt(outcomes)

    async def has_room(self) -> bool:
        """Judged afresh, since a service that says it is full is sent nothing that would show otherwise."""
        outbox = self._open_outbox()
        size, cap = outbox.size_on_disk(), outbox.policy.max_outbox_bytes
        if outbox.is_durable:
            return size < cap
        return size < cap * _NEARLY_FULL and await self._threads.run(self._can_write)

    def _can_write(self) -> bool:
        outbox = self._open_outbox()
        try:
            outbox.group.create()
            with tempfile.TemporaryFile(dir=outbox.group.folder, buffering=0) as probe:
                probe.write(b"probe")
            if outbox._disk:
                outbox._disk.file.database.require_room(1 << 20)
        except STORAGE_ERRORS:
            return False
        return True


def _writer(backlog: Backlog) -> str:
    path = backlog.file.database.path
    return path.stem if path else ""
