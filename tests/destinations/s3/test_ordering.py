"""Conflicts and races, on stores with and without conditional writes."""

import asyncio

import pytest

from evalsinks import S3Sink
from evalsinks.delivery.sink import StoreNote
from evalsinks.destinations.s3 import S3Hint, S3Note
from evalsinks.redaction.payload import digest_of, restamped
from evalsinks.redaction.runs import seal_heartbeat
from evalsinks.redaction.stamps import as_partial, next_stamp
from tests.destinations.s3.helpers import RUN_KEY, check, failure, kept, manifest, payload, write
from tests.destinations.s3.scripted import error

lacking = pytest.mark.parametrize("conditions", ["ignore", "refuse"])
any_store = pytest.mark.parametrize("conditions", ["honour", "ignore", "refuse"])


def before_put(store, header, rival):
    """Let another sink write just before our next put with this header is served."""

    async def step(request):
        if request.method == "PUT" and request.path.endswith(rival.key) and header in request.headers:
            store.always = None
            await write(store.url(), rival)

    store.always = step


async def test_once_the_store_is_known_a_write_is_one_request(store):
    async with S3Sink.from_url(store.url()) as sink:
        await sink.write(payload(key="first.json"))
        assert [seen.method for seen in store.seen] == ["GET", "PUT", "PUT"]
        assert "content-md5" in store.seen[1].headers
        await sink.write(payload(key="second.json"))
    [only] = store.seen[3:]
    assert (only.method, only.headers["if-none-match"], "content-md5" in only.headers) == ("PUT", "*", False)


@pytest.mark.parametrize("checksums", ["ignore", "refuse"])
async def test_a_store_without_sha256_checksums_gets_md5(store, checksums):
    store.checksums = checksums
    assert await write(store.url(), payload(key="a.json"), payload(key="b.json")) is None
    assert all("content-md5" in seen.headers for seen in store.seen if seen.method == "PUT")
    assert list(store.objects()) == ["a.json", "b.json"]


@any_store
@pytest.mark.parametrize("rival_is_newer", [True, False])
@pytest.mark.parametrize("replacing", [True, False])
async def test_a_writer_that_gets_in_between_is_not_lost(store, conditions, rival_is_newer, replacing):
    store.conditions = conditions
    first, older, newer = payload(b"0"), payload(b"1"), payload(b"2")
    ours, rival = (older, newer) if rival_is_newer else (newer, older)
    if replacing:
        await write(store.url(), first)
    before_put(store, "authorization", rival)
    await write(store.url(), ours)
    losers = kept(older, *[first] * replacing)
    if conditions == "honour":
        assert store.objects() == {newer.key: newer.body, **losers}
    else:
        assert store.objects().items() >= {**losers, **kept(newer)}.items()


@lacking
async def test_without_conditions_order_still_holds_and_the_receipt_says_so(store, conditions):
    store.conditions = conditions
    old, middle, new = payload(b"0"), payload(b"1"), payload(b"2")
    assert await write(store.url(), old) == [S3Note.NO_CONDITIONS]
    assert await write(store.url(), new) == [S3Note.NO_CONDITIONS]
    assert StoreNote.SUPERSEDED in await write(store.url(), payload(key="other.json"), middle)
    assert store.objects().items() >= {new.key: new.body, **kept(old, middle, new)}.items()


async def test_a_store_that_fails_every_if_match_counts_as_lacking_conditions(store):
    async def never_matches(request):
        return error(412, "PreconditionFailed") if "if-match" in request.headers else None

    store.always = never_matches
    old, new = payload(b"0"), payload(b"1")
    assert await write(store.url(), old, new) == [S3Note.NO_CONDITIONS]
    assert store.objects() == {new.key: new.body, **kept(old, new)}


async def test_endless_contention_ends_the_attempt(store):
    async def changes_each_time(request):
        if request.method == "PUT":
            store.stored["nightly.json"] = b"", {"etag": str(len(store.seen))}

    store.always = changes_each_time
    assert await failure(write(store.url(), payload())) == ("unavailable", S3Hint.CONTENDED)


@any_store
async def test_a_foreign_object_is_kept_whatever_its_key(store, conditions):
    store.conditions = conditions
    report, run = payload(), manifest("running")
    store.stored = {key: (b"theirs", {"etag": '"1"'}) for key in (report.key, run.key)}
    for each in (report, run):
        assert StoreNote.DISPLACED in await write(store.url(), each)
    digest = digest_of(b"theirs")
    theirs = dict.fromkeys([report.superseded_key(digest), f"superseded/{RUN_KEY}/{digest}"], b"theirs")
    assert store.objects().items() >= {report.key: report.body, run.key: run.body, **theirs}.items()


@any_store
@pytest.mark.parametrize("order", [1, -1])
async def test_a_run_ends_as_completed_in_either_order(store, conditions, order):
    store.conditions = conditions
    for each in [manifest("running"), manifest("completed")][::order]:
        assert await write(store.url(), each) is None
    assert store.objects() == {RUN_KEY: manifest("completed").body}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("conditions", "readable"), [("honour", True), ("refuse", True), ("honour", False)])
async def test_an_ended_run_json_that_loses_is_kept(store, conditions, readable, order):
    store.conditions, store.readable = conditions, readable
    old, new = manifest("failed"), manifest("completed")
    await write(store.url(), *[old, new][::order])
    assert store.objects() == {RUN_KEY: new.body, f"runs/nightly/superseded/{old.digest}.json": old.body}


@pytest.mark.parametrize("options", ["", "&conditional=no"])
@pytest.mark.parametrize("order", [1, -1])
async def test_a_later_partial_report_never_replaces_a_completed_one(bucket, options, order):
    completed, partial = payload(b"completed"), restamped(payload(b"partial"), as_partial(next_stamp()))
    notes = [await write(bucket.url() + options, each) or () for each in [completed, partial][::order]]
    assert bucket.objects().items() >= {completed.key: completed.body, **kept(partial)}.items()
    assert (StoreNote.PARTIAL in notes[1]) == (order == 1)


@pytest.mark.parametrize("order", [1, -1])
async def test_a_put_only_role_ends_its_own_run(store, order):
    store.readable = False
    assert await write(store.url(), *[manifest("running"), manifest("completed")][::order]) is None
    assert store.objects() == {RUN_KEY: manifest("completed").body}


async def test_a_put_only_role_never_replaces_anothers_run(store):
    store.readable = False
    await write(store.url(), manifest("completed"))
    late = manifest("interrupted")
    assert await write(store.url(), late) == [S3Note.UNCHECKED]
    assert store.objects() == {RUN_KEY: manifest("completed").body, f"superseded/{RUN_KEY}/{late.digest}": late.body}


@pytest.mark.parametrize("conditions", ["honour", "refuse"])
async def test_a_put_only_role_can_repeat_a_batch(store, conditions):
    store.readable, store.conditions = False, conditions
    batch = payload(key="runs/nightly/writer-000001.jsonl", kind="samples")
    assert await write(store.url(), batch, batch) is None
    assert store.objects() == {batch.key: batch.body}


@pytest.mark.parametrize(("conditions", "options"), [("refuse", ""), ("ignore", "conditional=no")])
async def test_with_neither_conditions_nor_reading_nothing_is_overwritten(store, conditions, options):
    store.readable, store.conditions = False, conditions
    report = payload()
    store.stored[report.key] = b"theirs", {"etag": '"1"'}
    assert await write(store.url(options), report) == [S3Note.UNCHECKED]
    assert store.objects() == {report.key: b"theirs", **kept(report)}


async def test_sinks_racing_on_a_real_server_lose_nothing(bucket):
    *losers, newest = payloads = [payload(b"%d" % index) for index in range(4)]
    sinks = [await S3Sink.from_url(bucket.url() + "&conditional=yes").__aenter__() for _ in payloads]
    await asyncio.gather(*(sink.write(each) for sink, each in zip(sinks, payloads, strict=True)))
    await asyncio.gather(*(sink.__aexit__() for sink in sinks))
    assert bucket.objects() == {newest.key: newest.body, **kept(*losers)}


async def test_check_clears_up_after_a_store_that_verifies_nothing(store):
    store.checksums = "ignore"
    assert (await check(store.url()), store.objects()) == (None, {})
    store.readable = False
    assert await check(store.url()) == [S3Note.PROBE_LEFT, S3Note.PUT_ONLY]


def demand(store, *headers):
    """Give the bucket a policy that denies any put without one of these headers."""

    async def policy(request):
        is_denied = request.method == "PUT" and not any(header in request.headers for header in headers)
        return error(403, "AccessDenied") if is_denied else None

    store.always = policy


@pytest.mark.parametrize(("readable", "notes"), [(True, None), (False, [S3Note.PUT_ONLY])])
async def test_check_passes_where_a_policy_demands_a_condition(store, readable, notes):
    store.readable = readable
    demand(store, "if-none-match")
    assert (await check(store.url()), store.objects()) == (notes, {})


async def test_check_passes_on_a_store_that_refuses_conditions(store):
    store.conditions = "refuse"
    assert (await check(store.url()), store.objects()) == (None, {})


async def test_check_removes_what_an_earlier_check_left(store):
    store.checksums, store.stored[".evalsinks-check"] = "ignore", (b"probe", {"etag": '"1"'})
    assert (await check(store.url()), store.objects()) == (None, {})


@pytest.mark.parametrize("order", [1, -1])
async def test_the_loser_is_kept_where_a_policy_demands_a_condition(store, order):
    demand(store, "if-none-match", "if-match")
    old, new = payload(b"0"), payload(b"1")
    for each in [old, new][::order]:
        await write(store.url(), each)
    assert store.objects() == {new.key: new.body, **kept(old)}


@pytest.mark.parametrize("readable", [True, False])
async def test_where_a_policy_lets_nothing_be_replaced_the_newer_is_stored_beside(store, readable):
    store.readable = readable
    demand(store, "if-none-match")
    old, new = manifest("running"), manifest("completed")
    assert await write(store.url(), old, new) == [S3Note.NOT_REPLACED]
    assert store.objects() == {RUN_KEY: old.body, f"superseded/{RUN_KEY}/{new.digest}": new.body}


async def test_a_role_that_may_only_read_is_not_taken_for_such_a_policy(store):
    await write(store.url(), manifest("running"))
    demand(store)
    assert await failure(write(store.url(), manifest("completed"))) == ("permission", S3Hint.MAY_NOT_PUT)


async def test_heartbeats_pass_a_policy_that_demands_a_condition(store):
    async def policy(request):
        is_bare = request.method == "PUT" and not {"if-match", "if-none-match"} & {*map(str.lower, request.headers)}
        return error(403, "AccessDenied") if is_bare else None

    store.always = policy
    first, second = (seal_heartbeat("r", next_stamp()) for _ in range(2))
    await write(store.url(), first, second)
    assert store.objects() == {second.key: second.body}
