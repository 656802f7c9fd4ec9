"""One file of the outbox: each payload once, and a row for each sink that does not have it yet. Every call blocks."""

import hashlib
import sqlite3
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from evalsinks.delivery.outbox.receipts import RecordId, note_dropping
from evalsinks.delivery.outbox.stats import FIGURES, QueueStats, stats_of
from evalsinks.delivery.outcomes import Outcome
from evalsinks.delivery.storage.connections import Schema, is_damage
from evalsinks.delivery.storage.database import Database
from evalsinks.redaction.payload import Payload, _mint

VERSION = 1
_IDS = "(SELECT value FROM json_each(?))"


def schema(sinks: int) -> Schema:
    """A sink is its position in the group's `sinks.json`. A delivery's id is `payload * sinks + sink`."""
    sound = f"sink BETWEEN 0 AND {sinks - 1} AND id = payload * {sinks} + sink AND payload IN (SELECT id FROM payloads)"
    unaddressed = "FROM payloads WHERE id NOT IN (SELECT payload FROM deliveries)"
    return Schema(
        VERSION,
        """CREATE TABLE payloads (
            id INTEGER PRIMARY KEY, kind TEXT NOT NULL, key TEXT NOT NULL, stamp INTEGER NOT NULL,
            streamed INTEGER NOT NULL, needs TEXT, size INTEGER NOT NULL, checksum BLOB NOT NULL, body BLOB NOT NULL);
        CREATE TABLE deliveries (
            id INTEGER PRIMARY KEY, payload INTEGER NOT NULL, sink INTEGER NOT NULL,
            dead INTEGER NOT NULL DEFAULT 0, attempts INTEGER NOT NULL DEFAULT 0, error BLOB)""",
        f"SELECT NOT EXISTS (SELECT 1 FROM deliveries WHERE NOT ({sound})) AND NOT EXISTS (SELECT 1 {unaddressed})",
        # Which sinks still need a payload may be what was lost. Sending it twice is harmless, so all get it.
        f"""DELETE FROM deliveries WHERE NOT ({sound});
        INSERT OR IGNORE INTO deliveries (id, payload, sink)
        SELECT payloads.id * {sinks} + value, payloads.id, value FROM payloads, json_each('{list(range(sinks))}')""",
    )


class OutboxRecord(NamedTuple):
    """A payload in the outbox, without its body. It is not sent to a sink before those that it `needs`."""

    id: int
    size: int
    stamp: int
    needs: str | None = None
    attempts: int = 0


class SegmentFile:
    def __init__(self, database: Database, sinks: int) -> None:
        self.database = database
        self._sinks = sinks
        self.last_id: int = database.query("SELECT coalesce(max(id), 0) FROM payloads")[0][0]

    @classmethod
    def claim(cls, path: Path, sinks: int, *, create: bool) -> "SegmentFile | None":
        database = Database.claim(schema(sinks), path, create=create)
        try:
            return cls(database, sinks) if database else None
        except BaseException:
            if database:
                database.close()
            raise

    def place_of(self, id: int) -> RecordId:
        return RecordId(self.database.path.stem if self.database.path else "", id)

    def append(self, items: Sequence[tuple[Payload, str | None]]) -> list[OutboxRecord]:
        """Store payloads for every sink, durably, under consecutive ids."""
        first = self.last_id + 1
        entries = [OutboxRecord(id, len(p.body), p.stamp, needs) for id, (p, needs) in enumerate(items, first)]
        rows = [
            (entry.id, p.kind, p.key, p.stamp, p.streamed, needs, entry.size, _checksum(p), p.body)
            for entry, (p, needs) in zip(entries, items, strict=True)
        ]
        self.database.require_room(sum(entry.size for entry in entries))
        with self.database.transaction():
            self.database.insert("payloads", rows)
            self.database.query(
                "INSERT INTO deliveries (id, payload, sink) SELECT payloads.id * ? + value, payloads.id, value "
                "FROM payloads CROSS JOIN json_each(?) WHERE payloads.id >= ?",
                *(self._sinks, str(list(range(self._sinks))), first),
            )
        self.last_id += len(entries)
        return entries

    def pending(self, sink: int, after: int, up_to: int, limit: int) -> list[OutboxRecord]:
        rows = self.database.query(
            "SELECT payload, size + 0, stamp + 0, CAST(needs AS BLOB), attempts + 0 "
            "FROM deliveries JOIN payloads ON payloads.id = payload "
            "WHERE deliveries.id BETWEEN ? AND ? AND sink = ? AND NOT dead ORDER BY deliveries.id LIMIT ?",
            *((after + 1) * self._sinks, up_to * self._sinks + sink, sink, limit),
        )
        return [
            OutboxRecord(id, size or 0, stamp or 0, needs and needs.decode(errors="replace"), attempts or 0)
            for id, size, stamp, needs, attempts in rows
        ]

    def load(self, id: int) -> Payload | None:
        """The payload, or None if it is damaged."""
        try:
            rows = self.database.query(
                "SELECT kind, key, stamp, streamed, checksum, body FROM payloads WHERE id = ?", id
            )
            [(kind, key, stamp, streamed, checksum, body)] = rows
            payload = _mint(kind, key, body, stamp, streamed=bool(streamed))
        except (sqlite3.Error, ValueError, TypeError) as error:
            if is_damage(error):
                return None
            raise
        return payload if _checksum(payload) == checksum else None

    def any_pending(self, sink: int, ids: str) -> bool:
        rows = self.database.query(
            "SELECT 1 FROM json_each(CASE WHEN json_valid(?1) THEN ?1 ELSE '[]' END) "
            "JOIN deliveries ON deliveries.id = value * ?2 + ?3 WHERE NOT dead LIMIT 1",
            *(ids, self._sinks, sink),
        )
        return bool(rows)

    def record(self, outcomes: Mapping[tuple[int, int], Outcome | None]) -> None:
        """Note the latest outcome of each (payload, sink). None means that the sink is done with it."""
        done = [id * self._sinks + sink for (id, sink), outcome in outcomes.items() if outcome is None]
        with self.database.transaction():
            self._forget(done)
            for (id, sink), outcome in outcomes.items():
                if outcome is not None:
                    self.database.query(
                        "UPDATE deliveries SET dead = ?, attempts = ?, error = ? WHERE id = ?",
                        *(outcome.state == "dead", outcome.attempts, msgspec.json.encode(outcome.error)),
                        id * self._sinks + sink,
                    )

    def _forget(self, deliveries: Sequence[int]) -> None:
        self.database.query(f"DELETE FROM deliveries WHERE id IN {_IDS}", str(deliveries))
        self.database.query(
            f"DELETE FROM payloads WHERE id IN {_IDS} AND NOT EXISTS (SELECT 1 FROM deliveries "
            "WHERE deliveries.id BETWEEN payloads.id * ?2 AND payloads.id * ?2 + ?2 - 1)",
            *(str(list({delivery // self._sinks for delivery in deliveries})), self._sinks),
        )

    def revive(self, sinks: Collection[int]) -> list[tuple[int, int]]:
        """Make these sinks' dead letters pending again. Returns (sink, count) pairs."""
        chosen = f"WHERE dead AND sink IN {_IDS}"
        with self.database.transaction():
            counts = self.database.query(f"SELECT sink, count(*) FROM deliveries {chosen} GROUP BY 1", str([*sinks]))
            self.database.query(f"UPDATE deliveries SET dead = 0 {chosen}", str([*sinks]))
        return counts

    def drop(self, sinks: Collection[int], *, pending_too: bool) -> int:
        with self.database.transaction():
            sql = f"SELECT id FROM deliveries WHERE sink IN {_IDS} AND (dead OR ?)"
            ids = [id for (id,) in self.database.query(sql, str([*sinks]), pending_too)]
            if ids and self.database.path:
                note_dropping(self.database.path)
            self._forget(ids)
        self.database.shrink()
        return len(ids)

    def tallies(self) -> list[QueueStats]:
        return stats_of(self.database.query(FIGURES), self._sinks)

    def close(self, *, all_delivered: bool = False) -> None:
        """Let go of the file, and remove it if it is empty. On a full disk, only the caller may know that it is."""
        try:
            empty = all_delivered or not self.database.query("SELECT 1 FROM payloads LIMIT 1")
        except sqlite3.Error:
            empty = False
        self.database.close(remove=empty)


def _checksum(payload: Payload) -> bytes:
    """It covers where the body goes as well as the body."""
    described = f"{payload.kind}\0{payload.key}\0{payload.stamp}\0{payload.streamed:d}\0{payload.digest}"
    return hashlib.sha256(described.encode()).digest()[:16]
