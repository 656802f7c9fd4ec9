import asyncio
import subprocess
import sys

import pytest

from evalsinks import S3Sink
from evalsinks.delivery.sink import on_progress
from tests.destinations.s3.helpers import failure, payload, write

FORKING = """
import asyncio, gc, os, sys, warnings
from evalsinks import S3Sink
from evalsinks.testing import example_report, sealed

async def in_child():
    async with sink:
        await sink.write(sealed(example_report("child")))

warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.
sink, loop = S3Sink.from_url(sys.argv[1]), asyncio.new_event_loop()
loop.run_until_complete(sink.__aenter__())
loop.run_until_complete(sink.write(sealed(example_report("before"))))
if not (child := os.fork()):
    asyncio.run(in_child())
    del sink
    gc.collect()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
loop.run_until_complete(asyncio.wait_for(sink.write(sealed(example_report("after"))), 30))
loop.run_until_complete(sink.__aexit__())
loop.close()
"""

IMPORTING = """
import asyncio, sys
from evalsinks import S3Sink
from evalsinks.testing import example_report, sealed

async def main(report):
    async with S3Sink.from_url(sys.argv[1]) as sink:
        loaded = set(sys.modules)
        await sink.check()
        await sink.write(report)
        assert [await sink.read(stored.key) async for stored in sink.list()] == [report.body]
    print(sys.modules.keys() - loaded)

asyncio.run(main(sealed(example_report())))
"""


async def test_a_forked_child_makes_its_own_connections_and_leaves_the_parents_working(store):
    ports = {}

    async def note_port(request):
        ports[request.path.removeprefix("/evals/")] = request.transport.get_extra_info("peername")[1]

    store.always = note_port
    command = [sys.executable, "-c", FORKING, store.url()]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert ports["before.json"] == ports["after.json"] != ports["child.json"]


@pytest.mark.parametrize("size", [10, 30_000_000])
async def test_closing_ends_a_write_that_hangs(store, size):
    arrived = asyncio.Event()

    async def stop_reading(request):
        await request.content.read(1)
        arrived.set()
        await asyncio.Event().wait()

    store.always = stop_reading
    async with asyncio.timeout(20):
        async with S3Sink.from_url(store.url("conditional=yes")) as sink:
            hung = asyncio.ensure_future(sink.write(payload(bytes(size))))
            await arrived.wait()
            for _ in range(200):  # Turns of the loop, in which the upload fills every buffer.
                await asyncio.sleep(0)
        kind, _ = await failure(hung)
    assert (kind, len(store.seen)) == ("unavailable", 1)


def test_once_it_is_open_nothing_is_imported_where_a_fork_would_not_wait(bucket):
    done = subprocess.run([sys.executable, "-c", IMPORTING, bucket.url()], capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("set()\n", "")


async def test_a_large_upload_reports_its_progress(store):
    steps = []
    token = on_progress.set(lambda: steps.append(None))
    await write(store.url("conditional=yes"), payload(bytes(4 << 20)))
    on_progress.reset(token)
    assert len(steps) == 16


async def test_many_writes_are_in_flight_at_once(store):
    everyone = asyncio.Barrier(32)

    async def wait_for_the_rest(request):
        await everyone.wait()

    store.always = wait_for_the_rest
    async with asyncio.timeout(30), S3Sink.from_url(store.url("conditional=yes")) as sink:
        await asyncio.gather(*(sink.write(payload(key=f"{index}.json")) for index in range(32)))
    assert len(store.objects()) == 32


async def test_a_second_user_does_not_close_it_for_the_first(store):
    async with S3Sink.from_url(store.url()) as sink:
        async with sink:
            await sink.write(payload())
        assert await sink.read("nightly.json") == b"{}"
    with pytest.raises(RuntimeError, match="async with"):
        await sink.write(payload())
