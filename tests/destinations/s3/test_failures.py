import asyncio
import inspect
import itertools
import socket
import time
from email.utils import formatdate
from http import HTTPStatus

import aiohttp
import pytest
from aiohttp import web
from botocore import exceptions

from evalsinks import S3Sink, SinkError
from evalsinks.destinations.s3 import S3Hint, http_session
from evalsinks.destinations.s3.responses import _BY_CODE
from tests.destinations.s3.helpers import failure, payload, write
from tests.destinations.s3.scripted import CANARY, error
from tests.support.servers import free_port

ANSWERS = [
    (400, "ExpiredToken", "credentials", S3Hint.EXPIRED),
    (403, "RequestTimeTooSkewed", "credentials", S3Hint.CLOCK),
    (403, "InvalidAccessKeyId", "credentials", S3Hint.UNKNOWN_KEY),
    (403, "SignatureDoesNotMatch", "credentials", S3Hint.WRONG_SECRET),
    (403, "AccessDenied", "permission", S3Hint.MAY_NOT_PUT),
    (403, "AllAccessDisabled", "permission", S3Hint.ACCOUNT),
    (403, "InvalidObjectState", "permission", S3Hint.ARCHIVED),
    (404, "NoSuchBucket", "misconfigured", S3Hint.NO_BUCKET),
    (301, "PermanentRedirect", "misconfigured", S3Hint.WRONG_REGION),
    (400, "InvalidStorageClass", "misconfigured", S3Hint.BAD_STORAGE_CLASS),
    (400, "KMS.DisabledException", "misconfigured", S3Hint.BAD_KMS_KEY),
    (503, "SlowDown", "throttled", S3Hint.SLOW_DOWN),
    (429, CANARY, "throttled", S3Hint.SLOW_DOWN),
    (400, "RequestTimeout", "timeout", S3Hint.TIMED_OUT),
    (500, "InternalError", "unavailable", S3Hint.SERVER_FAILED),
    (200, "InternalError", "unavailable", S3Hint.SERVER_FAILED),
    (502, CANARY, "unavailable", S3Hint.SERVER_FAILED),
    (507, "XMinioStorageFull", "unavailable", S3Hint.FULL),
    (400, "BadDigest", "unavailable", S3Hint.DAMAGED),
    (409, "ConditionalRequestConflict", "unavailable", S3Hint.CONTENDED),
    (400, "EntityTooLarge", "rejected", S3Hint.TOO_LARGE),
    (400, "KeyTooLongError", "rejected", S3Hint.BAD_NAME),
]


async def test_each_answer_has_its_meaning_after_one_request(store):
    async with S3Sink.from_url(store.url("conditional=yes")) as sink:
        for status, code, kind, hint in ANSWERS:
            store.seen.clear()
            store.answer(lambda status=status, code=code: error(status, code, {"etag": '"1"'}))
            assert (await failure(sink.write(payload())), len(store.seen)) == ((kind, hint), 1), code


async def test_every_answer_has_a_meaning_and_only_the_payloads_faults_are_final(store):
    assert {meaning[1] for meaning in _BY_CODE.values()} <= {hint for *_, hint in ANSWERS} | {S3Hint.BAD_OPTION}
    bodies = [b"", b"\xff<", b"<html>", b'<?xml version="1.0" encoding="x"?><a/>', b"<Error><Code>New</Code></Error>"]
    bodies += [b"<Error><Code><a>1</a></Code></Error>", b"<Error/>"]
    final = set()
    async with S3Sink.from_url(store.url("conditional=yes")) as sink:
        for status, body in itertools.product([status for status in HTTPStatus if status >= 200] + [499, 599], bodies):
            store.answer(lambda status=status, body=body: web.Response(status=status, body=body))
            kind, hint = await failure(sink.write(payload()))
            assert isinstance(hint, S3Hint)
            final |= {status} if kind == "rejected" else set()
    assert final == {413}


async def test_every_error_of_the_libraries_is_translated(store, monkeypatch):
    found = {**vars(exceptions), **vars(aiohttp.client_exceptions)}.values()
    families = [each for each in found if inspect.isclass(each) and issubclass(each, Exception)]
    assert len(families) > 100
    async with S3Sink.from_url(store.url()) as sink:
        for family in [*families, OSError, ValueError]:

            async def fail(*_, family=family):
                raise family.__new__(family, CANARY)

            monkeypatch.setattr(http_session.AIOHTTPSession, "send", fail)
            kind, hint = await failure(sink.write(payload()))
            assert kind not in ("rejected", "internal")
            assert isinstance(hint, S3Hint)


async def test_the_servers_wish_to_wait_is_passed_on(store):
    async with S3Sink.from_url(store.url()) as sink:
        in_an_hour = formatdate(time.time() + 3600, usegmt=True)
        for header, seconds in [("7", 7), (in_an_hour, pytest.approx(3600, abs=120)), ("soon", None)]:
            store.answer(lambda header=header: error(503, "SlowDown", {"Retry-After": header}))
            with pytest.raises(SinkError) as caught:
                await sink.write(payload())
            assert caught.value.retry_after == seconds


@pytest.mark.parametrize("status", [200, 301, 302, 404])
@pytest.mark.parametrize("page", [f"<html>{CANARY}</html>", f"<!doctype html><p>{CANARY}"])
async def test_a_web_page_is_not_taken_for_s3(store, status, page):
    elsewhere = {"Location": f"{store.endpoint}/elsewhere"}
    store.answer(lambda: web.Response(status=status, text=page, headers=elsewhere))
    async with S3Sink.from_url(store.url("conditional=yes")) as sink:
        for attempt in (sink.write(payload()), sink.check(), sink.read("a"), anext(sink.list())):
            assert await failure(attempt) == ("misconfigured", S3Hint.NOT_S3)
    assert len(store.seen) == 4


@pytest.mark.parametrize(
    "listing",
    [
        "<IsTruncated>true</IsTruncated>",
        "<IsTruncated>false</IsTruncated><Contents><Key>a</Key></Contents>",
        "<IsTruncated>false</IsTruncated><Contents><Key>a</Key><Size>big</Size></Contents>",
        "<IsTruncated>true</IsTruncated><NextContinuationToken>always</NextContinuationToken>",
    ],
)
async def test_a_broken_listing_is_not_taken_for_a_whole_one(store, listing):
    store.answer(lambda: web.Response(text=f"<ListBucketResult>{listing}</ListBucketResult>"))
    async with S3Sink.from_url(store.url()) as sink:
        assert await failure(anext(sink.list())) == ("misconfigured", S3Hint.NOT_S3)


async def test_a_large_body_follows_a_redirect_to_its_region_which_is_remembered(store):
    async def only_in_ireland(request):
        if "/eu-west-1/" not in request.headers["authorization"]:
            await request.content.read()
            return error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-1"})
        return None

    store.always, large = only_in_ireland, payload(bytes(1_000_000))
    await write(store.url("conditional=yes"), large, payload(key="next.json"))
    assert (store.objects(), len(store.seen)) == ({large.key: large.body, "next.json": b"{}"}, 3)


async def test_an_option_that_is_refused_is_not_taken_for_a_lack_of_conditions(store):
    store.answer(lambda: error(400, "InvalidArgument"))
    async with S3Sink.from_url(store.url()) as sink:
        store.script.append(lambda request: asyncio.sleep(0))
        assert await failure(sink.write(payload())) == ("misconfigured", S3Hint.BAD_OPTION)
        store.always = None
        assert await sink.write(payload()) is None
    assert list(store.objects()) == ["nightly.json"]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (b"", ("unavailable", S3Hint.DISCONNECTED)),
        (b"HTTP/1.1 200 OK\r\nETag: a\r\nContent-Length: 9\r\n\r\ncut", ("unavailable", S3Hint.DISCONNECTED)),
        (f"-ERR {CANARY}\r\n\r\n".encode(), ("misconfigured", S3Hint.NOT_S3)),
    ],
)
async def test_a_broken_answer(store, answer, expected):
    async def hang_up(request):
        request.transport.write(answer)
        request.transport.close()
        return web.Response()

    store.always = hang_up
    assert await failure(write(store.url(), payload())) == expected


async def test_a_server_that_hangs_up_on_large_bodies_is_asked_first_from_then_on(store):
    async def refuse_unread(request):
        if "expect" not in request.headers:
            request.transport.abort()
        return error(403, "AccessDenied")

    store.always, large = refuse_unread, payload(bytes(2_000_000))
    async with S3Sink.from_url(store.url("conditional=yes")) as sink:
        assert await failure(sink.write(large)) == ("unavailable", S3Hint.DISCONNECTED)
        assert await failure(sink.write(large)) == ("permission", S3Hint.MAY_NOT_PUT)
        store.always = None
        await sink.write(large)
    assert store.objects() == {large.key: large.body}


async def test_a_silent_server_is_a_timeout(store, monkeypatch):
    monkeypatch.setattr(http_session, "_READ_SECONDS", 0.05)
    store.always = lambda request: asyncio.Event().wait()
    assert await failure(write(store.url(), payload())) == ("timeout", S3Hint.TIMED_OUT)


async def test_a_closed_port(keys):
    url = f"s3://evals?endpoint=http://127.0.0.1:{free_port()}"
    assert await failure(write(url, payload())) == ("unavailable", S3Hint.UNREACHABLE)


async def test_an_unknown_host(keys, monkeypatch):
    async def unknown(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, CANARY)

    monkeypatch.setattr(aiohttp.TCPConnector, "_resolve_host", unknown)
    url = "s3://evals?endpoint=http://localhost:1"
    assert await failure(write(url, payload())) == ("unavailable", S3Hint.NO_HOST)


async def test_tls_to_a_plain_port(store):
    url = store.url().replace("http:", "https:")
    assert await failure(write(url, payload())) == ("misconfigured", S3Hint.NO_TLS)


async def test_a_proxy_is_used_and_named_when_it_fails(store, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", store.endpoint)
    await write("s3://evals?endpoint=http://127.0.0.1:1", payload())
    assert list(store.objects()) == ["nightly.json"]
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    assert await failure(write(store.url(), payload())) == ("unavailable", S3Hint.PROXY)
