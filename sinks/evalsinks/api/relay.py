"""The router behind the service, which takes payloads that are already sealed."""

import secrets
from collections.abc import Callable, Sequence

from evalsinks.api.router import Router
from evalsinks.delivery import maintenance
from evalsinks.delivery.outbox.receipts import RECEIPTS_FILE, RecordId, peek_outcomes
from evalsinks.delivery.outcomes import Delivery, Receipt, SinkStats
from evalsinks.redaction.payload import Payload, require_payload
from evalsinks.state import SettingsError, write_once

_NEARLY_FULL = 0.9


class Relay(Router):
    """Accepts only what it can make durable, and raises `OutboxFullError` otherwise."""

    async def outbox_id(self) -> str:
        """Stands for this state folder and set of sinks, to which a `RecordId` belongs. It is lost when they are."""
        group = self._open().outbox.group

        def read() -> str:
            group.create()
            return write_once(group.folder / RECEIPTS_FILE, secrets.token_bytes(16)).hex()

        try:
            return await self._threads.run(read)
        except OSError as error:
            raise SettingsError(f"the state folder cannot be used: {error.strerror}; see --state-dir") from None

    def on_delivered(self, observe: Callable[[str, int], None]) -> None:
        """Have `observe` called with the sink's name and the payload's stamp after each delivery."""
        for lane in self._open().outbox.lanes:
            lane.on_delivered = observe

    async def accept(self, payload: Payload, after: Sequence[RecordId] = ()) -> tuple[RecordId, Delivery]:
        require_payload(payload)
        outbox = self._open().outbox
        delivery = outbox.new_delivery()
        ticket = await outbox.accept(payload, delivery, after=outbox.tickets_at(after), durable_only=True)
        return ticket.backlog.file.place_of(ticket.id), delivery

    async def receipt_at(self, place: RecordId) -> Receipt | None:
        """How things stand by the outbox's file, or None if that cannot vouch for the payload."""
        outbox = self._open().outbox
        outcomes = await self._threads.run(peek_outcomes, outbox.group.folder, place, len(outbox.lanes))
        if outcomes is None:
            return None
        by_name = {lane.name: outcomes[lane.index] for lane in outbox.lanes}
        return Receipt({name: by_name[name] for name in outbox.stats()})

    async def has_room(self) -> bool:
        """Judged afresh, since a service that says it is full is sent nothing that would show otherwise."""
        outbox = self._open().outbox
        size, cap = outbox.holdings.size_on_disk(), outbox.policy.max_outbox_bytes
        if outbox.is_durable:
            return size < cap
        return size < cap * _NEARLY_FULL and await self._threads.run(outbox.holdings.can_write)

    async def stranded(self) -> dict[str, SinkStats]:
        return await self._threads.run(maintenance.stranded, self.state_dir, self._open().outbox.group)
