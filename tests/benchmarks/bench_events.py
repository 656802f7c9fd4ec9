"""Events to OTLP, redacted and durable, against the stock SDK's logging path, which is neither.

Both go over HTTP to a receiver in another process, which counts the records. A time runs from the first call until the
last record has been acknowledged. The SDK is given a queue that holds the whole burst, so that it drops nothing.
"""

import contextlib
import json
import logging
import multiprocessing
import random
import statistics
import string
import tempfile
import threading
import time
import uuid

import structlog
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.instrumentation.logging.handler import LoggingHandler
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor

from evalsinks import BlockingRouter
from evalsinks.integrations.logging import EventHandler
from evalsinks.integrations.structlog import EventProcessor
from tests.benchmarks import Figure
from tests.support.otlp import Answer, Receiver


def usual(dice, number):
    """Each event has an id of its own, and one in a hundred has an address to mask."""
    return {
        "job_id": str(uuid.UUID(int=dice.getrandbits(128), version=4)),
        "queue": dice.choice(["default", "judges", "gpu-large"]),
        "attempt": dice.randrange(4),
        "input_tokens": dice.randrange(20_000),
        "seconds": dice.random() * 30,
        "owner": f"user{number}@example.org" if number % 100 == 0 else "scheduler",
    }


def wide(dice, number):
    fields = usual(dice, number) | {f"gauge_{index}": dice.random() for index in range(20)}
    return fields | {f"shard_{index}": f"s-{dice.randrange(5000)}" for index in range(20)}


def nested(dice, number):
    settings = {"temperature": dice.random(), "model": "judge-7", "stream": True, "seed": None}
    return usual(dice, number) | {"settings": settings, "ranks": dice.sample(range(99), 5), "tags": ["a", "b"]}


def non_ascii(dice, number):
    words = ["返金", "は", "まだ", "ですか", "größer", "возврат"]
    return usual(dice, number) | {name: " ".join(dice.choices(words, k=12)) for name in ("reason", "title", "city")}


def secret(dice, number):
    key = "ghp_" + "".join(dice.choices(string.ascii_letters + string.digits, k=36))
    return usual(dice, number) | {"owner": f"user{number}@example.org", "via": key}


def workload(count, seed, shape=usual):
    dice = random.Random(seed)
    return (shape(dice, number) for number in range(count))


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


def _logger(handler):
    logger = logging.Logger("worker")
    logger.addHandler(handler)
    return logger


def _log(logger, events):
    for fields in events:
        logger.info("job finished", extra=fields)


def _log_f_strings(logger, events):
    for fields in events:
        logger.info(f"job {fields['job_id']} on {fields['queue']} took {fields['seconds']:.2f} s")


def _log_exceptions(logger, events):
    for fields in events:
        try:
            json.loads(fields["queue"])
        except ValueError:
            logger.exception("job failed", extra=fields)


def _log_by_structlog(logger, events, processor=structlog.stdlib.render_to_log_kwargs):
    bound = structlog.wrap_logger(logger, [structlog.processors.add_log_level, processor]).bind()
    for fields in events:
        bound.info("job finished", **fields)


def _emit(router, events):
    for fields in events:
        router.emit({"event": "job finished", **fields})


def _handler(log):
    return lambda router, events: log(_logger(EventHandler(router)), events)


def _processor(router, events):
    _log_by_structlog(structlog.ReturnLogger(), events, EventProcessor(router))


# What is timed, its fields, how many, our way, and the way to the SDK's handler.
CASES = [
    ("emit", usual, 30_000, _emit, _log),
    ("logging handler", usual, 30_000, _handler(_log), _log),
    ("structlog processor", usual, 15_000, _processor, _log_by_structlog),
    ("handler, 46 fields", wide, 5000, _handler(_log), _log),
    ("handler, nested fields", nested, 10_000, _handler(_log), _log),
    ("handler, non-ASCII text", non_ascii, 15_000, _handler(_log), _log),
    ("handler, two secrets in each", secret, 15_000, _handler(_log), _log),
    ("handler, f-strings", usual, 15_000, _handler(_log_f_strings), _log_f_strings),
    ("handler, exceptions", usual, 5000, _handler(_log_exceptions), _log_exceptions),
]


def _by_us(send, url, events):
    with tempfile.TemporaryDirectory() as state, BlockingRouter([url], state_dir=state, drain_timeout=120) as router:
        send(router, events)


def _by_sdk(log, url, events):
    provider = LoggerProvider(shutdown_on_exit=False)
    exporter = OTLPLogExporter(f"{url.removeprefix('otlp+')}/v1/logs")
    provider.add_log_record_processor(
        BatchLogRecordProcessor(exporter, max_queue_size=1 << 20, max_export_batch_size=2048)
    )
    log(_logger(LoggingHandler(logger_provider=provider)), events)
    provider.force_flush()
    provider.shutdown()


def _timed(call, *arguments):
    wall, cpu = time.perf_counter(), time.process_time()
    call(*arguments)
    return time.perf_counter() - wall, time.process_time() - cpu


def _rate(url, received, what, shape, count, send, log):
    times = {(_by_us, send): [], (_by_sdk, log): []}
    for seed in range(3):
        events = list(workload(count, seed, shape))
        for way, taken in times.items():
            taken.append(_timed(*way, url, events))
            assert received() == count
    (wall, cpu), (sdk_wall, sdk_cpu) = (map(min, zip(*taken, strict=True)) for taken in times.values())
    detail = f"{count / wall:,.0f} a second; {cpu / count * 1e6:.0f} against {sdk_cpu / count * 1e6:.0f} µs of CPU each"
    return Figure(f"{what}: rate to OTLP", sdk_wall / wall, "x the SDK", at_least=2, detail=detail)


def _delays(url, *, is_busy):
    """From a lone `emit` to the end of its commit, while this thread sleeps or keeps the interpreter busy."""
    stored, delays = threading.Event(), []
    with tempfile.TemporaryDirectory() as state, BlockingRouter([url], state_dir=state) as router:
        store = router._events.writer.store
        router._events.writer.store = lambda lines: (store(lines), stored.set())
        for fields in workload(30, 0):
            stored.clear()
            start = time.perf_counter()
            _emit(router, [fields])
            while not (stored.is_set() if is_busy else stored.wait()):
                pass
            delays.append((time.perf_counter() - start) * 1000)
    what = f"time to durable, {'beside a busy thread' if is_busy else 'idle'}: worst of 30"
    return Figure(what, max(delays), "ms", at_most=200, detail=f"median {statistics.median(delays):.0f} ms")


def run():
    with _counting_receiver() as (url, received):
        yield from (_rate(url, received, *case) for case in CASES)
        yield _delays(url, is_busy=False)
        yield _delays(url, is_busy=True)
        received()
        seconds, _ = _timed(_by_us, _emit, url, workload(10**6, 9))
        detail = f"{10**6 / seconds:,.0f} a second, making them included"
        yield Figure(
            "burst of 1,000,000: lost or repeated", abs(10**6 - received()), "events", at_most=0, detail=detail
        )
