import asyncio
import socket
import struct
from contextlib import asynccontextmanager, suppress

import pytest

from evalsinks import Router, decode, encode
from evalsinks.testing import MemorySink
from tests.benchmarks.workload import document
from tests.support.reports import sample
from tests.support.s3 import S3Server
from tests.support.sinks import until


@asynccontextmanager
async def flaky_link(endpoint, fault):
    """A proxy. While `fault["mode"]` is "reset" it cuts a large body half-way; while "silent" it never answers."""
    tasks = set()

    async def pump(reader, writer, client):
        sent = 0
        while data := await reader.read(16384):
            sent += len(data)
            if client and fault["mode"] == "reset" and sent > 100_000:
                client.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                fault["hits"] += 1
                return
            if client and fault["mode"] == "silent":
                fault["hits"] += 1
            else:
                writer.write(data)
                await writer.drain()

    async def serve(from_client, to_client):
        tasks.add(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection("127.0.0.1", int(endpoint.rpartition(":")[2]))
        pumps = [
            asyncio.create_task(pump(*ends))
            for ends in [(from_client, to_server, to_client), (from_server, to_client, None)]
        ]
        with suppress(asyncio.CancelledError):
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        for task, writer in zip(pumps, (to_server, to_client), strict=True):
            task.cancel()
            writer.transport.abort()
        await asyncio.gather(*pumps, return_exceptions=True)

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    server.close()
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.mark.parametrize(("mode", "kind"), [("reset", "unavailable"), ("silent", "timeout")])
async def test_a_bad_link_is_retried_and_leaves_no_torn_object(bucket, s3_server, mode, kind):
    fault, report, healthy = {"mode": mode, "hits": 0}, decode(document(1000)), MemorySink()
    async with flaky_link(s3_server.endpoint, fault) as link:
        url = f"s3://{bucket.name}?endpoint={link}&name=s3"
        async with Router([url, healthy], attempt_timeout=2) as router:
            delivery = await router.write_report(report)
            await until(lambda: fault["hits"] and getattr(delivery.receipt.outcomes["s3"].error, "kind", "") == kind)
            assert (len(healthy.objects), bucket.objects()) == (1, {})
            fault["mode"] = None
            assert (await delivery.wait(120)).ok
    assert bucket.objects() == {f"{report.id}.json": encode(report)}


async def test_the_store_is_stopped_and_started_in_the_middle_of_a_run(tmp_path, monkeypatch):
    with S3Server() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        bucket = server.new_bucket()
        async with Router([server.url(bucket) + "&name=s3", tmp_path], drain_timeout=60) as router:
            async with router.run(id="r", suite="suite", target="target") as run:
                await run.add(sample("before"))
                await until(lambda: router.stats()["s3"].delivered == 2)
                await asyncio.to_thread(server.stop)
                await run.add(sample("during"))
                await until(lambda: router.stats()["s3"].retried and router.stats()[str(tmp_path)].delivered == 3)
                await asyncio.to_thread(server.start)
                await run.add(sample("after"))
            assert run.status == "completed"
        files = {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*.json*")}
        assert (run.delivery.receipt.ok, server.objects(bucket)) == (True, files)
    assert len(decode(files["r.json"]).samples) == 3
