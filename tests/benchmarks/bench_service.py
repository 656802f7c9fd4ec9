"""The service on loopback: its rate beside the library's, each call's, a large body's stall, overload, scale-out.

`OVERLOAD_SECONDS=300` makes the overload last five minutes, which writes several gigabytes of temporary files.
"""

import asyncio
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import uvloop

from evalsinks import Router, decode
from evalsinks.report.codec import MAX_BYTES
from tests.benchmarks import Figure
from tests.benchmarks.http_load import Load, SlowDestination, body
from tests.benchmarks.workload import document
from tests.support.nats import Cluster
from tests.support.servers import HOST
from tests.support.service import ServiceProcess, eventually

_REPORTS = 3000
_CONNECTIONS = 64
_WORKER_CONCURRENCY = 4


def _load_average():
    return f"load average {os.getloadavg()[0]:.1f}"


def _wait_until_delivered(service):
    eventually(lambda: not any(sink["pending"] for sink in service.sinks().values()), 600)


async def _library_rate(folder):
    reports = iter([decode(body(number)) for number in range(_REPORTS)])

    async def write():
        for report in reports:
            await router.write_report(report)

    async with Router(folder / "reports", state_dir=folder / "state") as router:
        started = time.perf_counter()
        await asyncio.gather(*(write() for _ in range(_CONNECTIONS)))
        while any(sink.pending for sink in router.stats().values()):
            await asyncio.sleep(0.01)
        return _REPORTS / (time.perf_counter() - started)


def _service_rate(service, first):
    started, load = time.perf_counter(), Load(service, first)
    uvloop.run(load.send(_REPORTS, _CONNECTIONS))
    _wait_until_delivered(service)
    assert load.statuses == {202: _REPORTS}
    return _REPORTS / (time.perf_counter() - started)


def rates(folder):
    """Reports a second, until the last is in the folder. The library's are decoded beforehand; the two take turns."""
    with ServiceProcess(folder / "rate") as service:
        rounds = [
            (uvloop.run(_library_rate(folder / f"library-{turn}")), _service_rate(service, turn * _REPORTS))
            for turn in range(3)
        ]
    return tuple(map(statistics.median, zip(*rounds, strict=True)))


def _samples(count, evaluators):
    assessments = [{"evaluator": f"e{number}", "revision": "v1", "status": "pass"} for number in range(evaluators)]
    samples = [{"scenario_id": "@id@", "trial_index": trial, "assessments": assessments} for trial in range(count)]
    template = json.dumps({"suite": "v1", "target": "agent", "samples": samples}).encode()
    return lambda number: template.replace(b"@id@", b"case-%d" % number)


def _events(count):
    return lambda number: b'{"event": "job finished", "job": "job-%d", "seconds": 1.5}\n' % number * count


def _calls(service, where):
    """Requests a second from 64 connections, until the folder has the last."""
    for what, path, requests, make in [
        ("10-sample reports", "/v1/reports", 2000, body),
        ("1 sample a request", "/v1/runs/one/samples", 1000, _samples(1, 3)),
        ("1 sample, 40 evaluators", "/v1/runs/wide/samples", 500, _samples(1, 40)),
        ("100 samples a request", "/v1/runs/many/samples", 200, _samples(100, 3)),
        ("1 event a request", "/v1/events", 2000, _events(1)),
        ("1,000 events a request", "/v1/events", 100, _events(1000)),
    ]:
        started, load = time.perf_counter(), Load(service, path=path, body=make)
        uvloop.run(load.send(requests, _CONNECTIONS))
        _wait_until_delivered(service)
        assert load.statuses == {202: requests}
        yield Figure(f"{where}, {what}", requests / (time.perf_counter() - started), "a second", detail=_load_average())


def calls(folder):
    with ServiceProcess(folder / "calls") as service:
        yield from _calls(service, "one machine")
    if shutil.which("nats-server"):
        with Cluster(folder / "calls") as cluster:
            arguments = ["--queue", cluster.url, "--to", folder / "shared"]
            options = {"env": cluster.environment, "settings": "service.queue.max_bytes = 256_000_000"}
            with (
                ServiceProcess(folder / "calls-replica", *arguments, **options) as replica,
                ServiceProcess(folder / "calls-worker", *arguments, command="worker", **options),
            ):
                yield from _calls(replica, "JetStream")


def stalls(folder):
    valid = document(69_000, report_id="large").ljust(MAX_BYTES)
    cases = {
        "a 64 MiB report": (valid, 200),
        "an invalid 64 MiB report": (valid.replace(b'"provenance"', b'"provenancy"'), 400),
    }
    with ServiceProcess(folder / "stall") as service, ThreadPoolExecutor(1) as pool:
        for what, (large, status) in cases.items():
            started, longest = time.perf_counter(), 0
            sending = pool.submit(service.post, "/v1/reports?wait=60", large)
            while not sending.done():
                for call in (lambda: service.get("/healthz"), lambda: service.post("/v1/reports", body(0))):
                    asked = time.perf_counter()
                    assert call().status < 300
                    longest = max(longest, time.perf_counter() - asked)
                time.sleep(0.01)
            assert sending.result().status == status, sending.result()
            detail = f"its own answer took {time.perf_counter() - started:.1f} s; {_load_average()}"
            yield Figure(f"slowest small request beside {what}", longest, "s", at_most=1, detail=detail)


def _resident_mib(service):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(service.child.process.pid)])) / 1024


def overload(folder, sustained, seconds):
    settings, memory = "delivery.max_outbox_bytes = 67_108_864", []
    with ServiceProcess(folder / "overload", settings=settings) as service, ThreadPoolExecutor(1) as pool:
        load = Load(service)
        offering = pool.submit(uvloop.run, load.offer(2 * sustained, seconds, 900))
        while not offering.done():
            memory.append(_resident_mib(service))
            time.sleep(seconds / 60)
        offering.result()
        _wait_until_delivered(service)
        files = (service.reports / f"r{number:08}.json" for number in load.accepted)
        lost = sum(not f.exists() or f.read_bytes() != body(n) for f, n in zip(files, load.accepted, strict=True))
    third = len(memory) // 3
    middle, last = max(memory[third : 2 * third]), max(memory[2 * third :])
    offered = load.statuses.total() / seconds / sustained
    yield Figure(
        f"overload for {seconds:.0f} s: rate offered", offered, "x sustained", at_least=1.9, detail=_load_average()
    )
    yield Figure(
        "  peak memory, last third over middle third", last / middle, "x", at_most=1.1, detail=f"{last:.0f} MiB"
    )
    yield Figure("  unclear refusals", load.unclear, "", at_most=0, detail=f"statuses {dict(load.statuses)}")
    yield Figure("  lost after a 202", lost, "", at_most=0)


async def _scale_out(folder, cluster, stack):
    destination = SlowDestination(0.05)
    listener = await asyncio.start_server(destination.serve, HOST, 0)
    arguments = ["--queue", cluster.url, "--to", f"http://{HOST}:{listener.sockets[0].getsockname()[1]}"]
    options = {"settings": f"delivery.concurrency = {_WORKER_CONCURRENCY}\nservice.queue.max_bytes = 256_000_000"}

    async def start(name, command):
        process = ServiceProcess(folder / name, *arguments, command=command, env=cluster.environment, **options)
        return await asyncio.to_thread(stack.enter_context, process)

    async def rate():
        await asyncio.sleep(1)
        before, started = len(destination.arrivals), time.perf_counter()
        await asyncio.sleep(4)
        return (len(destination.arrivals) - before) / (time.perf_counter() - started)

    load = Load(await start("replica", "serve"))
    await load.send(4000, _CONNECTIONS)
    await start("worker", "worker")
    one = await rate()
    await asyncio.gather(*(start(f"worker-{number}", "worker") for number in range(3)))
    four = await rate()
    assert len(destination.arrivals) < len(load.accepted), "the backlog ran out"
    await asyncio.to_thread(stack.close)
    await asyncio.sleep(0.1)
    listener.close()
    return one, four


def scale_out(folder):
    if not shutil.which("nats-server"):
        print("  scale-out is skipped: nats-server is not on PATH")
        return
    with Cluster(folder) as cluster, ExitStack() as stack:
        one, four = uvloop.run(_scale_out(folder, cluster, stack))
    detail = f"{four:.0f} against {one:.0f} a second, concurrency {_WORKER_CONCURRENCY} each; {_load_average()}"
    yield Figure("four workers over one, 50 ms destination", four / one, "x", at_least=3.5, detail=detail)


def run():
    with tempfile.TemporaryDirectory(prefix="evalsinks-bench-") as name:
        folder = Path(name)
        library, service = rates(folder)
        detail = f"{service:.0f} against {library:.0f} a second; {_load_average()}"
        yield Figure("HTTP into a folder, over the library", service / library, "x", at_least=0.7, detail=detail)
        yield from calls(folder)
        yield from stalls(folder)
        yield from scale_out(folder)
        yield from overload(folder, service, float(os.environ.get("OVERLOAD_SECONDS", "15")))
