"""For tests: a sink that keeps what it gets, and the contract that every sink must meet."""

import asyncio
import builtins
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any

from evalsinks.delivery.sink import Hint, Sink, SinkError, Store, StoredObject, StoreNote, opened
from evalsinks.delivery.versioning import Version, resolve
from evalsinks.redaction.payload import Payload, require_payload
from evalsinks.redaction.redactor import Redactor
from evalsinks.report.codec import decode
from evalsinks.report.kinds import KINDS
from evalsinks.report.model import Assessment, Measurement, Report, Sample

__all__ = ["MemorySink", "SinkContract", "StoreContract", "example_report", "require_payload", "sealed"]


class MemorySink:
    """A store in memory. `payloads` lists every write in order of arrival; `objects` maps keys to what they hold."""

    accepts = frozenset(KINDS)

    def __init__(self, name: str = "memory") -> None:
        self.name = name
        self.payloads: builtins.list[Payload] = []
        self.objects: dict[str, Payload] = {}

    @property
    def reports(self) -> dict[str, Report]:
        """The current whole reports, by id."""
        whole = (decode(payload.body) for key, payload in self.objects.items() if "/" not in key)
        return {report.id: report for report in whole}

    async def write(self, payload: Payload) -> Sequence[Hint] | None:
        require_payload(payload)
        self.payloads.append(payload)
        stored = self.objects.setdefault(payload.key, payload)
        resolution = resolve(payload, Version(stored.body, stored.stamp))
        self.objects[payload.key], loser = (payload, stored) if resolution.replaces else (stored, payload)
        if resolution.loser_key:
            self.objects[resolution.loser_key] = loser
        return resolution.notes or None

    async def read(self, key: str) -> bytes | None:
        return self.objects[key].body if key in self.objects else None

    async def list(self, prefix: str = "") -> AsyncIterator[StoredObject]:
        for key, payload in sorted(self.objects.items()):
            if key.startswith(prefix):
                yield StoredObject(key, len(payload.body), datetime.fromtimestamp(payload.stamp / 1e9, UTC))


def example_report(id: str = "example", *, samples: int = 3, score: float = 0.5) -> Report:
    measurements = [Measurement(name="score", value=score, unit="ratio")]
    assessments = [Assessment(evaluator="judge", status="pass", measurements=measurements)]
    cases = [Sample(scenario_id=f"case-{index}", assessments=assessments) for index in range(samples)]
    return Report.build(id=id, suite="suite-1", target="agent-1", samples=cases)


def sealed(report: Report) -> Payload:
    """The report's payload, under a key of this process alone. Each call gives a higher stamp."""
    return _redactor.seal(report)


_redactor = Redactor(key=secrets.token_hex(16))


async def _raised(call: Callable[[], Any]) -> Exception | None:
    try:
        await call()
    except Exception as error:
        return error
    return None


class SinkContract:
    """What a router relies on. Subclass it as `Test...` under pytest with an async plugin, and define two fixtures.

    `sink` is a new, unopened sink with an empty destination. `broken_sink` is one whose destination is out of reach.
    Define `arrived` too, unless the sink is a `Store`.
    """

    async def arrived(self, sink: Any, payload: Payload) -> bool:
        """Whether the destination has the payload, asked while the sink is open."""
        return bool(await sink.read(payload.key) == payload.body)

    async def test_the_destination_has_the_payload_when_write_returns(self, sink: Sink) -> None:
        payload = sealed(example_report("na\u00efve id #1 & 50%+"))
        async with opened(sink):
            assert not await self.arrived(sink, payload)
            await sink.write(payload)
            assert await self.arrived(sink, payload)

    async def test_a_payload_can_be_written_twice(self, sink: Sink) -> None:
        payload = sealed(example_report())
        async with opened(sink):
            assert await sink.write(payload) == await sink.write(payload)
            assert await self.arrived(sink, payload)

    async def test_concurrent_writes_all_arrive(self, sink: Sink) -> None:
        payloads = [sealed(example_report(f"report-{index}")) for index in range(16)]
        async with opened(sink):
            await asyncio.gather(*map(sink.write, payloads))
            assert [await self.arrived(sink, payload) for payload in payloads] == [True] * 16

    async def test_a_cancelled_write_leaves_the_sink_usable(self, sink: Sink) -> None:
        payload = sealed(example_report())
        async with opened(sink):
            write = asyncio.ensure_future(sink.write(payload))
            await asyncio.sleep(0)
            was_under_way = write.cancel()
            await asyncio.wait([write])
            assert write.cancelled() == was_under_way
            await sink.write(payload)
            assert await self.arrived(sink, payload)

    async def test_it_can_be_opened_again_under_the_same_name(self, sink: Sink) -> None:
        name = sink.name
        assert name
        for id in ("first", "second"):
            payload = sealed(example_report(id))
            async with opened(sink):
                await sink.write(payload)
                assert await self.arrived(sink, payload)
            assert sink.name == name

    async def test_only_a_payload_is_accepted(self, sink: Sink) -> None:
        real = sealed(example_report())
        forged: Any = SimpleNamespace(**{name: getattr(real, name) for name in Payload.__slots__})
        async with opened(sink):
            assert isinstance(await _raised(lambda: sink.write(forged)), TypeError)
            assert not await self.arrived(sink, real)

    async def test_an_outage_is_a_retryable_error_without_foreign_text(self, broken_sink: Sink) -> None:
        async def attempt() -> None:
            async with opened(broken_sink):
                await broken_sink.write(sealed(example_report()))

        error = await _raised(attempt)
        assert isinstance(error, SinkError)
        assert error.retryable
        assert (error.__cause__, error.__context__) == (None, None)


class StoreContract(SinkContract):
    """What a sink that can be read back must also do."""

    async def contents(self, sink: Store) -> dict[str, bytes | None]:
        return {stored.key: await sink.read(stored.key) async for stored in sink.list()}

    async def test_the_same_report_again_leaves_one_object(self, sink: Store) -> None:
        first, again = sealed(example_report()), sealed(example_report())
        async with opened(sink):
            for payload in (first, again, first):
                await sink.write(payload)
            assert await self.contents(sink) == {"example.json": first.body}

    async def test_a_newer_report_replaces_an_older_which_is_kept(self, sink: Store) -> None:
        old, new = (sealed(example_report(score=score)) for score in (0.9, 0.1))
        async with opened(sink):
            await sink.write(old)
            await sink.write(new)
            assert await self.contents(sink) == {new.key: new.body, old.superseded_key(old.digest): old.body}

    async def test_a_late_retry_does_not_replace_a_newer_report(self, sink: Store) -> None:
        old, new = (sealed(example_report(score=score)) for score in (0.9, 0.1))
        async with opened(sink):
            await sink.write(new)
            assert StoreNote.SUPERSEDED in (await sink.write(old) or ())
            assert await self.contents(sink) == {new.key: new.body, old.superseded_key(old.digest): old.body}

    async def test_a_report_sent_again_outranks_what_came_between(self, sink: Store) -> None:
        first, between, again = (sealed(example_report(score=score)) for score in (0.1, 0.9, 0.1))
        async with opened(sink):
            for payload in (first, again, between):
                await sink.write(payload)
            assert await sink.read(again.key) == again.body

    async def test_racing_writers_lose_nothing(self, sink: Store) -> None:
        *losers, newest = payloads = [sealed(example_report(score=index / 8)) for index in range(5)]

        async def write_as_a_lane_would(payload: Payload) -> None:
            for _ in range(20):
                if await _raised(lambda: sink.write(payload)) is None:
                    return

        async with opened(sink):
            await asyncio.gather(*map(write_as_a_lane_would, payloads))
            kept = {loser.superseded_key(loser.digest): loser.body for loser in losers}
            assert await self.contents(sink) == {newest.key: newest.body, **kept}

    async def test_listing_is_ordered_and_narrowed_by_prefix(self, sink: Store) -> None:
        payloads = [sealed(example_report(id)) for id in ("b-2", "a-1", "b-1")]
        async with opened(sink):
            await asyncio.gather(*map(sink.write, payloads))
            listed = [(stored.key, stored.size) async for stored in sink.list("b-")]
            assert listed == [("b-1.json", len(payloads[2].body)), ("b-2.json", len(payloads[0].body))]
            assert await sink.read("missing.json") is None
