"""Events to OTLP, redacted and durable, against the stock SDK's logging path, which is neither.

Both go over HTTP to a receiver in another process, which counts the records. A time runs from the first call until the
last record has been acknowledged. The SDK is given a queue that holds the whole burst, so that it drops nothing.
"""

import contextlib
import logging
import multiprocessing
import random
import statistics
import tempfile
import threading
import time
import uuid

from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.instrumentation.logging.handler import LoggingHandler
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor

from evalsinks import BlockingRouter
from evalsinks.integrations.logging import EventHandler
from tests.benchmarks import Figure
from tests.support.otlp import Answer, Receiver

MESSAGES = ["job finished", "job started", "retrying the call to the model", "cache miss", "wrote a checkpoint"]


def workload(count, seed):
    """Each event has an id of its own, and one in a hundred has an address to mask."""
    dice = random.Random(seed)
    for number in range(count):
        fields = {
            "job_id": str(uuid.UUID(int=dice.getrandbits(128), version=4)),
            "queue": dice.choice(["default", "judges", "gpu-large"]),
            "attempt": dice.randrange(4),
            "input_tokens": dice.randrange(20_000),
            "seconds": dice.random() * 30,
            "owner": f"user{number}@example.org" if number % 100 == 0 else "scheduler",
        }
        yield dice.choice(MESSAGES), fields


def _count_records(pipe):
    counts = []
    with Receiver(keep=False) as receiver, contextlib.suppress(EOFError):
        receiver.answer = lambda request: counts.append(len(request.records)) or Answer()
        pipe.send(receiver.url)
        while pipe.recv():
            pipe.send(sum(counts))
            counts.clear()


@contextlib.contextmanager
def _counting_receiver():
    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    process = spawning.Process(target=_count_records, args=[theirs], daemon=True)
    process.start()
    theirs.close()
    with ours:
        yield ours.recv(), lambda: ours.send(True) or ours.recv()
    process.join()


def _log_all(handler, events):
    logger = logging.Logger("worker")
    logger.addHandler(handler)
    for message, fields in events:
        logger.info(message, extra=fields)


def _by_emit(url, events):
    with tempfile.TemporaryDirectory() as state, BlockingRouter([url], state_dir=state, drain_timeout=120) as router:
        for message, fields in events:
            router.emit({"event": message, **fields})


def _by_handler(url, events):
    with tempfile.TemporaryDirectory() as state, BlockingRouter([url], state_dir=state, drain_timeout=120) as router:
        _log_all(EventHandler(router), events)


def _by_sdk(url, events):
    provider = LoggerProvider(shutdown_on_exit=False)
    exporter = OTLPLogExporter(f"{url.removeprefix('otlp+')}/v1/logs")
    provider.add_log_record_processor(
        BatchLogRecordProcessor(exporter, max_queue_size=1 << 20, max_export_batch_size=2048)
    )
    _log_all(LoggingHandler(logger_provider=provider), events)
    provider.force_flush()
    provider.shutdown()


def _timed(send, url, events):
    wall, cpu = time.perf_counter(), time.process_time()
    send(url, events)
    return time.perf_counter() - wall, time.process_time() - cpu


def _rates(url, received, count=30_000):
    times = {_by_emit: [], _by_handler: [], _by_sdk: []}
    for seed in range(3):
        events = list(workload(count, seed))
        for send, taken in times.items():
            taken.append(_timed(send, url, events))
            assert received() == count
    *ours, (sdk_wall, sdk_cpu) = (map(min, zip(*taken, strict=True)) for taken in times.values())
    for what, (wall, cpu) in zip(["emit", "logging handler"], ours, strict=True):
        detail = f"{count / wall:,.0f} against {count / sdk_wall:,.0f} events a second"
        yield Figure(f"{what} to OTLP: rate", sdk_wall / wall, "x the SDK", at_least=2, detail=detail)
        detail = f"{cpu / count * 1e6:.0f} against {sdk_cpu / count * 1e6:.0f} µs an event"
        yield Figure(f"{what} to OTLP: CPU", cpu / sdk_cpu, "x the SDK", detail=detail)


def _delays(url, *, is_busy):
    """From a lone `emit` to the end of its commit, while this thread sleeps or keeps the interpreter busy."""
    stored, delays = threading.Event(), []
    with tempfile.TemporaryDirectory() as state, BlockingRouter([url], state_dir=state) as router:
        store = router._events.writer.store
        router._events.writer.store = lambda lines: (store(lines), stored.set())
        for message, fields in workload(30, 0):
            stored.clear()
            start = time.perf_counter()
            router.emit({"event": message, **fields})
            while not (stored.is_set() if is_busy else stored.wait()):
                pass
            delays.append((time.perf_counter() - start) * 1000)
    what = f"time to durable, {'beside a busy thread' if is_busy else 'idle'}: worst of 30"
    return Figure(what, max(delays), "ms", at_most=200, detail=f"median {statistics.median(delays):.0f} ms")


def run():
    with _counting_receiver() as (url, received):
        yield from _rates(url, received)
        yield _delays(url, is_busy=False)
        yield _delays(url, is_busy=True)
        received()
        seconds, _ = _timed(_by_emit, url, workload(10**6, 9))
        detail = f"{10**6 / seconds:,.0f} a second, making them included"
        yield Figure(
            "burst of 1,000,000: lost or repeated", abs(10**6 - received()), "events", at_most=0, detail=detail
        )
