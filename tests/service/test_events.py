import json
import os

import pytest

from evalsinks import HttpSink, Router
from tests.service.helpers import all_bytes, fake_key
from tests.support.service import eventually


def stored(service, name):
    lines = [line for path in service.reports.glob("events/*/*.jsonl") for line in path.read_bytes().splitlines()]
    return [event for event in map(json.loads, lines) if event["event"] == name]


@pytest.mark.parametrize("count", [1, 5000])
def test_events_are_sealed_whether_plain_or_said_to_be_sealed(service, count):
    secret, name = fake_key(), f"sealed {count}"
    fields = {"seconds": 1.5, "prompt": "private words", "note": secret}
    claimed = {"version": "event/v1", "time": "2026-01-01T00:00:00Z", "level": "info", "event": name, "fields": fields}
    body = f"\ufeff{json.dumps({'event': name, **fields})}\r\n\r\n{json.dumps(claimed)}\r\n".encode()
    assert service.post("/v1/events?wait=60", body + body[3:] * (count - 1)).status == 200
    assert [event["fields"]["seconds"] for event in stored(service, name)] == [1.5] * 2 * count
    assert not any(private.encode() in all_bytes(service.folder) for private in (secret, "private words"))


@pytest.mark.parametrize(
    ("extra", "headers", "copies"),
    [
        ({}, [{}, {}], 2),
        ({"timestamp": "2026-01-01T00:00:00Z"}, [{}, {}], 1),
        ({"ts": 1790000000.25}, [{}, {}], 1),
        ({"job": {"ts": "2026-01-01T00:00:00Z"}}, [{}, {}], 2),
        ({"time": "2026-01-01"}, [{}, {}], 2),
        ({"time": 5_000_000_000}, [{}, {}], 2),
        ({}, [{"Idempotency-Key": "a"}] * 2, 1),
        ({"ts": 1790000000}, [{"Idempotency-Key": "a"}, {"Idempotency-Key": "b"}], 2),
        ({}, [{"Evalsinks-Stamp": "1700000000000000000"}] * 2, 1),
    ],
)
def test_a_repeat_is_stored_once_where_it_can_be_told_from_a_new_event(service, extra, headers, copies):
    name = f"tick {os.urandom(3).hex()}"
    ids = {service.post("/v1/events?wait=60", {"event": name, **extra}, each).json["id"] for each in headers}
    assert len(ids) == len(stored(service, name)) == copies


def test_one_bad_line_refuses_all_and_is_named_by_number(service):
    answer = service.post("/v1/events?wait=60", b'{"event": "before a bad line"}\nCANARY\n')
    assert (answer.problem, answer.json["detail"][:7]) == ((400, "invalid"), "line 2:")
    assert b"CANARY" not in answer.body
    assert stored(service, "before a bad line") == []
    assert service.post("/v1/events", b"\n").problem == (400, "invalid")


async def test_a_routers_events_arrive(service):
    async with Router(HttpSink(service.url, token=service.token)) as router:
        router.emit({"event": "from a router", "seconds": 2})
    assert [event["fields"] for event in eventually(lambda: stored(service, "from a router"))] == [{"seconds": 2}]
