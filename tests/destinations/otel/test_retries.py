"""Large payloads, and attempts after the first."""

import asyncio
import threading

import pytest

from evalsinks import Assessment, Measurement, OTelSink, Report, Sample
from evalsinks.destinations.otel import OTelHint, progress, signal_exporter
from evalsinks.testing import example_report, sealed
from tests.destinations.otel.helpers import each_once, failure_of, payload, send, until
from tests.support.otlp import Answer


@pytest.fixture
def small_requests(monkeypatch):
    monkeypatch.setattr(signal_exporter, "MAX_REQUEST_BYTES", 4000)


def refuse_over(receiver, limit):
    receiver.answer = lambda request: Answer(413 if len(request.body) > limit else 200)


async def test_requests_are_capped_in_bytes(receiver, url):
    await send(url, payload(samples=4000))

    assert 990_000 < max(len(request.body) for request in receiver.requests) <= 1_000_000
    assert each_once(receiver.spans, 4001)
    assert each_once(receiver.logs, 4000)


async def test_a_request_that_is_too_large_is_halved_and_the_size_remembered(receiver, url):
    refuse_over(receiver, 5000)
    async with OTelSink(url) as sink:
        await sink.write(payload("first", samples=100))
        refusals = sum(not request.accepted for request in receiver.requests)
        await sink.write(payload("second", samples=100))

    assert 0 < refusals == sum(not request.accepted for request in receiver.requests)
    assert each_once(receiver.spans, 202)
    assert each_once(receiver.logs, 200)


def with_one_huge_sample(evaluators):
    scores = [Measurement(name=f"{index:0200}", value=1, unit="count") for index in range(200)]
    names = [f"judge-{index}" for index in range(evaluators)]
    plain, huge = ([Assessment(evaluator=n, status="pass", measurements=m) for n in names] for m in ([], scores))
    samples = [Sample(scenario_id=f"case-{n}", assessments=huge if n == 4 else plain) for n in range(9)]
    return sealed(Report.build(id="example", suite="s", target="t", samples=samples))


async def test_one_sample_that_cannot_fit_is_rejected_alone(receiver, url):
    refuse_over(receiver, 20_000)
    error = await failure_of(send(url, with_one_huge_sample(1)))

    assert (error.hint, error.rejected) == (OTelHint.TOO_LARGE, 2)
    assert each_once(receiver.spans, 9)
    assert each_once(receiver.logs, 8)


async def test_one_sample_over_our_own_cap_is_still_sent(receiver, url):
    await send(url, with_one_huge_sample(25), signals=["traces"])

    assert max(len(request.body) for request in receiver.requests) > 1 << 20
    assert each_once(receiver.spans, 10)


async def test_a_partial_rejection_is_counted_and_nothing_is_resent(receiver, url, small_requests):
    receiver.script("traces", Answer(rejected=2), Answer(rejected=1))
    receiver.script("logs", Answer(rejected=4), Answer(503))
    report = payload(samples=50)
    async with OTelSink(url) as sink:
        outage, rejection, again = [await failure_of(sink.write(report)) for _ in range(3)]

    assert outage.retryable
    assert (rejection.kind, rejection.hint, rejection.rejected) == ("rejected", OTelHint.PARTLY_REJECTED, 7)
    assert again.rejected == 7
    assert each_once(receiver.spans, 51)
    assert each_once(receiver.logs, 50)
    assert len(receiver.of("metrics")) == 1


async def test_a_dead_letter_sent_again_fills_just_the_gaps(receiver, url, small_requests):
    receiver.script("logs", Answer(), Answer(400), Answer(), Answer(400))
    report = payload(samples=50)
    async with OTelSink(url) as sink:
        error = await failure_of(sink.write(report))
        assert error.rejected == 50 - len(receiver.logs) > 0
        assert await sink.write(report) is None

    assert each_once(receiver.logs, 50)
    assert each_once(receiver.spans, 51)


async def test_a_retry_resumes_even_after_closing(receiver, url, small_requests):
    receiver.script("traces", Answer(), Answer(), Answer(503))
    sink, report = OTelSink(url), payload(samples=50)
    async with sink:
        await failure_of(sink.write(report))
    async with sink:
        await sink.write(report)

    assert each_once(receiver.spans, 51)
    assert each_once(receiver.logs, 50)


async def test_a_retry_resumes_after_a_cancelled_attempt(receiver, url, small_requests):
    receiver.script("traces", Answer(), Answer(), Answer(hold=threading.Event()))
    report = payload(samples=50)
    async with OTelSink(url, signals=["traces"]) as sink:
        attempt = asyncio.create_task(sink.write(report))
        await until(receiver, lambda: len(receiver.requests) == 3)
        attempt.cancel()
        await asyncio.wait([attempt])
        await sink.write(report)

    assert each_once(receiver.spans, 51)


@pytest.mark.parametrize(("hung", "accepted"), [("traces", "logs"), ("logs", "traces")])
async def test_a_cancelled_attempt_keeps_what_one_signal_achieved_while_the_other_hung(receiver, hung, accepted):
    receiver.script(hung, Answer(hold=threading.Event()))
    async with OTelSink(receiver.url, signals=["traces", "logs"]) as sink:
        attempt = asyncio.create_task(sink.write(report := payload()))
        await until(receiver, lambda: len(receiver.requests) == 2)
        # A signal's batches go in order, so the first is answered once a second has arrived.
        later = asyncio.create_task(sink.write(payload("later")))
        await until(receiver, lambda: len(receiver.of(accepted)) == 2)
        attempt.cancel()
        await later
        await sink.write(report)

    assert each_once(receiver.spans, 8)
    assert each_once(receiver.logs, 6)


async def test_the_same_content_goes_once(receiver):
    report = example_report()
    async with OTelSink(receiver.url) as sink:
        await asyncio.gather(*(sink.write(sealed(report)) for _ in range(3)))

    assert len(receiver.requests) == 3


def write_many(sink, count, **options):
    writes = (sink.write(payload(f"report-{index}", **options)) for index in range(count))
    return asyncio.gather(*writes, return_exceptions=True)


async def test_spans_and_events_of_large_writes_are_under_way_together(receiver, url):
    receiver.always(Answer(hold=(release := threading.Event())))
    async with OTelSink(url) as sink:
        writes = write_many(sink, 8, samples=300)
        await until(receiver, lambda: len(receiver.requests) == 16)
        release.set()
        assert await writes == [None] * 8

    assert each_once(receiver.logs, 2400)


async def test_small_writes_share_a_request_for_each_signal(receiver, url):
    async with OTelSink(url) as sink:
        assert await write_many(sink, 32) == [None] * 32

    assert len(receiver.requests) == 3
    assert each_once(receiver.spans, 128)
    assert each_once(receiver.logs, 96)


@pytest.mark.parametrize("limit", [2000, 10_000])
async def test_shared_requests_keep_to_the_destinations_size(receiver, limit):
    refuse_over(receiver, limit)
    async with OTelSink(receiver.url) as sink:
        assert await write_many(sink, 32, samples=6) == [None] * 32

    assert each_once(receiver.logs, 192)


async def test_a_refused_payload_spoils_none_that_shared_its_request(receiver, url):
    receiver.answer = lambda request: Answer(400 if b"report-2" in request.body else 200)
    async with OTelSink(url) as sink:
        errors = await write_many(sink, 5)

    assert [error and (error.hint, error.rejected) for error in errors] == [
        None,
        None,
        (OTelHint.INVALID, 7),
        None,
        None,
    ]
    assert each_once(receiver.logs, 12)


async def test_dropped_records_spoil_no_payload_that_shared_their_request_and_end_the_sharing(receiver):
    receiver.answer = lambda request: Answer(rejected=int(b"report-1" in request.body))
    async with OTelSink(receiver.url, signals=["logs"]) as sink:
        assert [error and error.rejected for error in await write_many(sink, 3)] == [None, 1, None]
        await write_many(sink, 3, samples=1)

    assert [len(request.records) for request in receiver.requests] == [9, 3, 3, 3, 1, 1, 1]


@pytest.mark.parametrize("answer", [Answer(500), Answer(disconnect=True)])
async def test_a_payload_that_breaks_the_server_does_not_fail_the_others_again(receiver, answer):
    receiver.answer = lambda request: answer if b"report-1" in request.body else Answer()
    async with OTelSink(receiver.url) as sink:
        await write_many(sink, 3)
        assert [error and error.kind for error in await write_many(sink, 3)] == [None, "unavailable", None]


def test_the_progress_cache_is_bounded_and_keeps_the_unfinished(monkeypatch):
    monkeypatch.setattr(progress, "MAX_PAYLOADS", 3)
    cache = progress.ProgressCache()
    unfinished = cache.progress("unfinished")
    for digest in "abcd":
        cache.progress(digest)
        cache.finish(digest, ())

    assert [cache.skipped_if_finished(digest) for digest in "abcd"] == [None, (), (), ()]
    assert cache.progress("unfinished") is unfinished
    for digest in "efg":
        cache.progress(digest)
    assert cache.progress("unfinished") is not unfinished
