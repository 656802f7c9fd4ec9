"""What only a real server shows: TLS, regions, checksums, encryption and restricted roles."""

import json
import os
import socket
from datetime import UTC, datetime, timedelta

import boto3
import pytest

from evalsinks import BlockingRouter, S3Sink
from evalsinks.destinations.s3 import S3Hint, S3Note, client, http_session
from evalsinks.testing import StoreContract, example_report
from tests.destinations.s3.helpers import RUN_KEY, check, failure, kept, manifest, payload, write
from tests.faults.children import script
from tests.faults.test_backlogs import leave_backlog
from tests.support.s3 import KMS_KEY, Bucket
from tests.support.sinks import down


@pytest.fixture
def bucket(strict_server, isolated_environment, monkeypatch):
    return Bucket(strict_server, monkeypatch)


@pytest.fixture
def assume_role(bucket, monkeypatch):
    """Switch to temporary credentials that the server allows only these actions."""

    def assume(*actions):
        statement = {"Effect": "Allow", "Action": actions, "Resource": [f"arn:aws:s3:::{bucket.name}/*"]}
        server = bucket.server
        sts = boto3.Session().client("sts", endpoint_url=server.endpoint, verify=str(server.ca_bundle))
        role = sts.assume_role(
            RoleArn="arn:aws:iam::000000000000:role/evals",
            RoleSessionName="test",
            Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]}),
        )["Credentials"]
        sts.close()
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", role["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", role["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", role["SessionToken"])

    return assume


class TestOverTls(StoreContract):
    @pytest.fixture
    def sink(self, bucket):
        return S3Sink.from_url(bucket.url())

    @pytest.fixture
    def broken_sink(self, bucket):
        return S3Sink(bucket.name, endpoint=bucket.server.endpoint)


async def test_the_ca_bundle_can_come_from_the_environment(bucket, monkeypatch):
    url = f"s3://{bucket.name}?endpoint={bucket.server.endpoint}"
    assert await failure(check(url)) == ("misconfigured", S3Hint.UNTRUSTED)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(bucket.server.ca_bundle))
    assert await check(url) is None


async def test_the_buckets_region_is_found_unless_one_was_chosen(bucket, monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    await write(bucket.url(), payload())
    assert list(bucket.objects()) == ["nightly.json"]
    assert await failure(check(bucket.url() + "&region=us-west-2")) == ("misconfigured", S3Hint.WRONG_REGION)


@pytest.mark.parametrize(
    ("variable", "hint"),
    [
        ("AWS_ACCESS_KEY_ID", S3Hint.UNKNOWN_KEY),
        ("AWS_SECRET_ACCESS_KEY", S3Hint.WRONG_SECRET),
        ("AWS_SESSION_TOKEN", S3Hint.EXPIRED),
    ],
)
async def test_check_tells_which_credential_is_wrong(bucket, monkeypatch, variable, hint):
    monkeypatch.setenv(variable, "wrong")
    assert await failure(check(bucket.url())) == ("credentials", hint)


async def test_check_names_a_wrong_clock(bucket, monkeypatch):
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime.now(UTC) - timedelta(hours=1))
    assert await failure(check(bucket.url())) == ("credentials", S3Hint.CLOCK)


async def test_check_names_plain_http_to_a_tls_port(bucket):
    assert await failure(check(bucket.url().replace("https:", "http:"))) == ("misconfigured", S3Hint.NOT_S3)


@pytest.mark.parametrize(
    ("option", "hint"), [("storage_class=COLD", S3Hint.BAD_STORAGE_CLASS), ("kms_key=missing", S3Hint.BAD_KMS_KEY)]
)
async def test_check_names_a_wrong_option(bucket, option, hint):
    assert await failure(check(f"{bucket.url()}&{option}")) == ("misconfigured", hint)


@pytest.mark.parametrize(("option", "algorithm"), [("sse=AES256", "AES256"), (f"kms_key={KMS_KEY}", "aws:kms")])
async def test_encrypted_reports_are_replaced_and_kept_encrypted(bucket, option, algorithm):
    old, new = payload(b"0"), payload(b"1")
    assert await check(f"{bucket.url()}&{option}") is None
    assert await write(f"{bucket.url()}&{option}", old, old, new) is None
    assert bucket.objects() == {new.key: new.body, **kept(old)}
    heads = [bucket.server.client().head_object(Bucket=bucket.name, Key=key) for key in bucket.objects()]
    assert {head["ServerSideEncryption"] for head in heads} == {algorithm}


async def test_the_server_refuses_bytes_that_changed_on_the_way(bucket, monkeypatch):
    async with S3Sink.from_url(bucket.url()) as sink:
        await sink.write(payload(key="sound.json"))
        monkeypatch.setattr(http_session, "sliced", lambda body: body[::-1])
        assert await failure(sink.write(payload())) == ("unavailable", S3Hint.DAMAGED)
    assert list(bucket.objects()) == ["sound.json"]


async def test_the_checksum_that_aws_gets_is_in_a_header_and_is_verified(bucket, monkeypatch):
    sent, send, create = [], http_session.S3HttpSession.send, client.S3Client._create

    def as_if_on_aws(self):
        create(self)
        self.is_aws = True

    monkeypatch.setattr(client.S3Client, "_create", as_if_on_aws)
    monkeypatch.setattr(http_session.S3HttpSession, "send", lambda *args: sent.append(args[1]) or send(*args))
    await write(bucket.url(), payload())
    [headers] = [request.headers for request in sent]
    assert "x-amz-checksum-sha256" in str(headers["authorization"])
    assert [name for name in ("content-encoding", "content-md5", "expect") if name in headers] == []
    monkeypatch.setattr(http_session, "sliced", lambda body: body[::-1])
    assert await failure(write(bucket.url(), payload(key="damaged.json"))) == ("unavailable", S3Hint.DAMAGED)


async def test_a_certificate_for_another_name_is_refused(bucket, monkeypatch):
    async def to_the_server(self, host, port, **_):
        return [{"hostname": host, "host": "127.0.0.1", "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    monkeypatch.setattr("aiohttp.TCPConnector._resolve_host", to_the_server)
    url = bucket.url().replace("127.0.0.1", "other.localhost")
    assert await failure(check(url)) == ("misconfigured", S3Hint.UNTRUSTED)


async def test_a_put_only_role(bucket, assume_role):
    assume_role("s3:PutObject")
    first, second = payload(b"0"), payload(os.urandom(2_000_000))
    async with S3Sink.from_url(bucket.url()) as sink:
        assert await sink.check() == [S3Note.PUT_ONLY]
        assert [await sink.write(each) for each in (first, manifest("running"), manifest("completed"))] == [None] * 3
        assert await sink.write(second) == [S3Note.UNCHECKED]
        for attempt in (sink.read(first.key), anext(sink.list())):
            assert await failure(attempt) == ("permission", S3Hint.MAY_NOT_READ)
    assert bucket.objects() == {first.key: first.body, RUN_KEY: manifest("completed").body, **kept(second)}


async def test_check_tells_a_put_only_role_that_the_bucket_is_missing(bucket, assume_role):
    bucket.server.client().delete_bucket(Bucket=bucket.name)
    assume_role("s3:PutObject")
    assert await failure(check(bucket.url())) == ("misconfigured", S3Hint.NO_BUCKET)


async def test_a_role_that_may_not_put(bucket, assume_role):
    assume_role("s3:GetObject")
    for attempt in (check(bucket.url()), write(bucket.url(), payload(bytes(20_000_000)))):
        assert await failure(attempt) == ("permission", S3Hint.MAY_NOT_PUT)


@pytest.mark.parametrize(
    ("addressed", "present", "algorithm"),
    [
        ("", "&sse=AES256", "AES256"),
        ("&sse=aws:kms", f"&kms_key={KMS_KEY}", "aws:kms"),
        ("&sse=AES256", "&sse=AES256&conditional=yes", "AES256"),
        ("&sse=AES256", "", None),
        (f"&kms_key={KMS_KEY}", "&sse=AES256", None),
        ("&kms_key=another", f"&kms_key={KMS_KEY}", None),
    ],
)
def test_a_backlog_can_gain_encryption_but_never_loses_it(bucket, caplog, addressed, present, algorithm):
    stalled = S3Sink.from_url(bucket.url() + addressed)
    stalled.write = down("store").write
    leave_backlog(stalled, count=1)
    caplog.clear()
    with BlockingRouter(bucket.url() + present):
        pass
    heads = [bucket.server.client().head_object(Bucket=bucket.name, Key=key) for key in bucket.objects()]
    assert [head.get("ServerSideEncryption") for head in heads] == ([algorithm] if algorithm else [])
    assert ("`evalsinks outbox drain` sends them" in caplog.text) == (not algorithm)


def test_drain_sends_each_backlog_with_its_own_encryption(bucket):
    for id, option in [("plain", ""), ("encrypted", f"&kms_key={KMS_KEY}")]:
        stalled = S3Sink.from_url(bucket.url() + option)
        stalled.write = down("store").write
        with BlockingRouter(stalled, drain_timeout=0) as router:
            router.write_report(example_report(id))
    assert script("from evalsinks_service.cli import main; main()", "outbox", "drain").returncode == 0
    heads = {key: bucket.server.client().head_object(Bucket=bucket.name, Key=key) for key in bucket.objects()}
    algorithms = {key: head.get("ServerSideEncryption") for key, head in heads.items()}
    assert algorithms == {"plain.json": None, "encrypted.json": "aws:kms"}
