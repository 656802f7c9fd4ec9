"""Reports to a folder, S3 and OTLP together, against the careful code that a user would write instead.

Both sides start from results in memory and end when all three destinations have them. Ours also validates, redacts and
keeps a durable outbox. The servers are other processes, so CPU times are the sender's.
"""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import boto3

from evalsinks import BlockingRouter, Report, Router, decode
from tests.benchmarks import Figure
from tests.benchmarks.bench_otel import distant_receiver, stock_sdk
from tests.benchmarks.workload import document
from tests.support.s3 import S3Server
from tests.support.servers import free_port, is_listening

_ids = (f"report-{number}" for number in itertools.count())


def _write_atomically(path, body):
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(body)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def _timed(send, items):
    wall, cpu = time.perf_counter(), time.process_time()
    send(items)
    return (time.perf_counter() - wall) / len(items), (time.process_time() - cpu) / len(items)


def _built(report):
    """Built from its samples inside the timing, as a runner's would be, so that no check is skipped."""
    times = {"started_at": report.started_at, "ended_at": report.ended_at}
    return Report.build(id=report.id, suite=report.suite, target=report.target, samples=report.samples, **times)


@contextlib.contextmanager
def _careful_code(folder, endpoint, bucket, otlp):
    def send(documents):
        for parsed in documents:
            body, name = json.dumps(parsed).encode(), f"{parsed['report']['id']}.json"
            _write_atomically(folder / name, body)
            client.put_object(Bucket=bucket, Key=name, Body=body)
            export(parsed["report"])

    client = boto3.client("s3", endpoint_url=endpoint)
    with stock_sdk(otlp.removeprefix("otlp+")) as export, contextlib.closing(client):
        yield send, json.loads


@contextlib.contextmanager
def _async_router(sinks):
    async def send(reports):
        deliveries = [await router.write_report(_built(report)) for report in reports]
        assert all([(await delivery.wait()).ok for delivery in deliveries])

    with asyncio.Runner() as runner:
        router = runner.run(Router(sinks).__aenter__())
        yield (lambda reports: runner.run(send(reports))), decode
        runner.run(router.aclose())


@contextlib.contextmanager
def _blocking_router(sinks):
    def send(reports):
        deliveries = [router.write_report(_built(report)) for report in reports]
        assert all(delivery.wait().ok for delivery in deliveries)

    with BlockingRouter(sinks) as router:
        yield send, decode


def _delay(port, upstream, seconds):
    async def pump(reader, writer, delay):
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                loop.call_later(delay, writer.write, data) if delay else writer.write(data)
        loop.call_later(delay, writer.close)

    async def serve(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", upstream)
        await asyncio.gather(pump(from_client, to_server, 0), pump(from_server, to_client, seconds))

    async def main():
        await (await asyncio.start_server(serve, "127.0.0.1", port)).serve_forever()

    asyncio.run(main())


@contextlib.contextmanager
def _far_away(endpoint, seconds):
    """A proxy that holds back each answer."""
    if not seconds:
        yield endpoint
        return
    port = free_port()
    process = multiprocessing.get_context("spawn").Process(
        target=_delay, args=(port, int(endpoint.rpartition(":")[2]), seconds)
    )
    process.start()
    try:
        while not is_listening(port):
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()


def _side_by_side(server, scratch, what, samples, counts, latency, rate, cpu):
    with distant_receiver(latency) as (otlp, _), _far_away(server.endpoint, latency) as endpoint:
        bucket, folder = server.new_bucket(), Path(tempfile.mkdtemp(dir=scratch))
        sinks = [folder, f"s3://{bucket}?endpoint={endpoint}", otlp]
        with (
            _careful_code(folder, endpoint, bucket, otlp) as a,
            _async_router(sinks) as b,
            _blocking_router(sinks) as c,
        ):
            sides = list(zip((a, b, c), (counts[1], counts[0], counts[0]), strict=True))
            rounds = [
                [
                    _timed(send, [read(document(samples, seed, next(_ids))) for seed in range(count)])
                    for (send, read), count in sides
                ]
                for _ in range(4)
            ][1:]  # The first opens connections.
    (their_wall, their_cpu), *ours = (
        map(statistics.median, zip(*side, strict=True)) for side in zip(*rounds, strict=True)
    )
    for name, (wall, used) in zip(("Router", "BlockingRouter"), ours, strict=True):
        detail = f"{1 / wall:.1f} against {1 / their_wall:.1f} reports a second"
        yield Figure(f"{what}, {name}: rate", their_wall / wall, "times", at_least=rate, detail=detail)
        detail = f"{used * 1000:.1f} against {their_cpu * 1000:.1f} ms"
        yield Figure(f"{what}, {name}: CPU", used / their_cpu, "times", at_most=cpu, detail=detail)


def _start_up(scratch):
    (scratch / "small.json").write_bytes(document(10))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    commands = [["-m", "evalsinks_service", "send", "small.json"], ["-c", "import aiobotocore.session"]]

    def seconds(command):
        start = time.perf_counter()
        subprocess.run([sys.executable, *command], cwd=scratch, env=environment, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    send, yardstick = map(min, zip(*[list(map(seconds, commands)) for _ in range(10)], strict=True))
    detail = f"{send * 1000:.0f} against {yardstick * 1000:.0f} ms"
    return Figure("a whole `send`, against importing aiobotocore", send / yardstick, "times", at_most=1, detail=detail)


def run():
    with tempfile.TemporaryDirectory() as scratch, S3Server() as server:
        if not server.is_minio:
            sys.exit("This benchmark needs minio on PATH.")
        with mock.patch.dict(os.environ, server.environment, EVALSINKS_STATE_DIR=f"{scratch}/state"):
            yield from _side_by_side(server, scratch, "1,000 samples", 1000, (20, 5), 0, 3, 1 / 3)
            yield from _side_by_side(server, scratch, "10 samples, 50 ms away", 10, (500, 10), 0.05, 10, 1 / 3)
            yield _start_up(Path(scratch))
