"""The release's streams, replayed into a real server, and then used by a replica and a worker."""

import asyncio
import base64
import json

import nats

from evalsinks import decode
from tests.released.helpers import jetstream, nats_server, samples_request, service, states, stored, unpack, verdicts
from tests.released.named_sink import NamedSink
from tests.support.nats import needs_nats

DELIVERED = {"archive": "delivered", "mirror": "delivered"}
SHARED = [f"shared-{number}" for number in range(8)]


async def replay(url, streams):
    """Each message gets its old sequence number, since delivery ids and `after` name those."""
    async with await nats.connect(url) as client:
        for stream in streams:
            name, messages = stream["config"]["name"], stream["messages"]
            first = messages[0]["seq"]
            made = await jetstream(client, f"STREAM.CREATE.{name}", **stream["config"], first_seq=first)
            assert "error" not in made
            for message in messages:
                lines = base64.b64decode(message.get("hdrs", "")).decode().splitlines()[1:]
                headers = dict(line.split(": ", 1) for line in lines if line) or None
                answer = await client.request(
                    message["subject"], base64.b64decode(message["data"]), 30, headers=headers
                )
                assert json.loads(answer.data)["seq"] == message["seq"]
            for config in stream["consumers"]:
                made = await jetstream(
                    client, f"CONSUMER.CREATE.{name}.{config['name']}", stream_name=name, config=config
                )
                assert "error" not in made


@needs_nats
def test_an_upgraded_cluster_answers_for_and_delivers_what_the_release_queued(tmp_path):
    ids = unpack("jetstream", tmp_path)
    sinks = NamedSink(tmp_path, "archive"), NamedSink(tmp_path, "mirror")
    for sink in sinks:
        sink.set_faults({"finished.json": "slow"})

    def receipt(name, wait=0):
        return states(replica.get(f"/v1/deliveries/{ids[name]}?wait={wait}"))

    def backlog():
        return {name: (sink["pending"], sink["dead"]) for name, sink in replica.sinks().items()}

    with nats_server(tmp_path) as url:
        asyncio.run(replay(url, json.loads((tmp_path / "streams.json").read_text())))
        with service(tmp_path, queue=url) as replica:
            assert backlog() == {"archive": (15, 1), "mirror": (15, 0)}
            assert [receipt(name) for name in ids if name.startswith("settled")] == [DELIVERED] * 9
            assert receipt("refused") == DELIVERED | {"archive": "dead"}
            assert receipt("shared-0") == receipt("chunked") == {"archive": "pending", "mirror": "pending"}

            with service(tmp_path, command="worker", queue=url):
                assert replica.post("/v1/sinks/retry").status == 200
                assert {name: receipt(name, 30) for name in ids} == dict.fromkeys(ids, DELIVERED)

                assert replica.post("/v1/runs/open/samples", samples_request(c="pass") | {"suite": "v4"}).status == 409
                assert replica.post("/v1/runs/open/samples", samples_request("v2", c="pass")).status == 409
                assert replica.post("/v1/runs/open/samples", samples_request(c="pass")).status == 202
                assert states(replica.post("/v1/runs/open/finish?wait=30", {"expected": 3})) == DELIVERED

    for sink in sinks:
        assert [stored(sink.folder, id) for id in SHARED] == [("completed", {id: "pass"}) for id in SHARED]
        assert stored(sink.folder, "chunked") == ("completed", {f"case-{number}": "pass" for number in range(1500)})
        assert stored(sink.folder, "finished") == ("completed", {"a": "pass", "b": "fail"})
        assert stored(sink.folder, "open") == ("completed", {"a": "pass", "b": "fail", "c": "pass"})
        assert sink.written.index("finished.json") < sink.written.index("runs/finished/run.json")
        # The one that was queued second has the older stamp.
        (older,) = sink.folder.glob("superseded/twice/*.json")
        assert (stored(sink.folder, "twice")[1], verdicts(decode(older.read_bytes()))) == ({"a": "pass"}, {"a": "fail"})
    assert stored(tmp_path / "archive", "refused") == ("completed", {"a": "pass"})
    assert "refused.json" not in sinks[1].written
