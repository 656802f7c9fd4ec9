import asyncio
import json
import logging
import secrets
import sys
from datetime import UTC, datetime, timedelta

import botocore.auth
import pytest
from aiohttp import web
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from evalsinks import Redactor, S3Sink
from evalsinks.destinations.s3 import S3Hint
from tests.destinations.s3.helpers import failure, logged, payload, write
from tests.destinations.s3.scripted import CANARY, ScriptedStore, error


def last_key(store):
    return store.seen[-1].headers["authorization"].split("Credential=")[1].split("/")[0]


@pytest.fixture
def credentials_file(store, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))

    def save(key, secret="s", token="t"):
        lines = f"aws_access_key_id={key}\naws_secret_access_key={secret}\naws_session_token={token}"
        (tmp_path / "credentials").write_text(f"[default]\n{lines}")

    return save


@pytest.fixture
async def sts(store, credentials_file, tmp_path, monkeypatch):
    """A role assumed with a web identity, as on Kubernetes. `issued` lists the secrets and tokens given out."""

    async def issue(request):
        sts.issued += [secrets.token_hex(8), secrets.token_hex(8)]
        fields = {
            "AccessKeyId": f"role-{len(sts.seen)}",
            "SecretAccessKey": sts.issued[-2],
            "SessionToken": sts.issued[-1],
            "Expiration": (datetime.now(UTC) + timedelta(minutes=sts.minutes)).isoformat(),
        }
        inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        result = "AssumeRoleWithWebIdentityResult"
        return web.Response(text=f"<R><{result}><Credentials>{inner}</Credentials></{result}></R>")

    async with ScriptedStore() as sts:
        sts.always, sts.issued, sts.minutes = issue, [], 60
        (tmp_path / "token").write_text("web-identity")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/evals")
        monkeypatch.setenv("AWS_ENDPOINT_URL", sts.endpoint)
        yield sts


@pytest.mark.parametrize(("status", "code"), [(400, "ExpiredToken"), (403, "RequestTimeTooSkewed")])
async def test_refused_credentials_are_looked_up_again(store, credentials_file, status, code):
    credentials_file("old")
    async with S3Sink.from_url(store.url()) as sink:
        credentials_file("new")
        store.answer(lambda: error(status, code))
        kind, _ = await failure(sink.write(payload()))
        assert (kind, last_key(store)) == ("credentials", "old")
        store.always = None
        await sink.write(payload())
    assert (last_key(store), list(store.objects())) == ("new", ["nightly.json"])


async def test_a_sink_opens_once_credentials_appear(store, credentials_file):
    sink = S3Sink.from_url(store.url())
    assert await failure(sink.__aenter__()) == ("credentials", S3Hint.NO_CREDENTIALS)
    credentials_file("new")
    async with sink:
        await sink.write(payload())
    assert last_key(store) == "new"


async def test_a_profiles_credential_process_is_run(store, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": "process", "SecretAccessKey": "s"}))
    (tmp_path / "config").write_text(f"[profile lab]\ncredential_process = cat {tmp_path / 'keys'}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    await write(store.url("profile=lab"), payload())
    assert last_key(store) == "process"
    (tmp_path / "keys").write_text(CANARY)
    assert await failure(write(store.url("profile=lab"), payload())) == ("credentials", S3Hint.CREDENTIALS_FAILED)


async def test_an_aws_login_profile_is_told_what_to_install(store, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[profile lab]\nlogin_session = arn:aws:iam::000000000000:user/evals")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.endpoint)
    monkeypatch.setattr("botocore.credentials.EC", None, raising=False)  # As without awscrt.
    kind, hint = await failure(write(store.url("profile=lab"), payload()))
    assert kind == "credentials"
    # An older botocore does not know such profiles.
    assert hint is (S3Hint.NEEDS_CRT if hasattr(botocore.credentials, "LoginProvider") else S3Hint.NO_CREDENTIALS)


async def test_a_role_is_renewed_before_it_expires_and_once_for_all_writes(store, sts):
    sts.minutes = 5
    async with S3Sink.from_url(store.url()) as sink:
        at_open, sts.minutes = len(sts.seen), 60
        await asyncio.gather(*(sink.write(payload(key=f"{index}.json")) for index in range(8)))
    assert len(sts.seen) == at_open + 1
    assert {seen.headers["x-amz-security-token"] for seen in store.seen} == {sts.issued[-1]}


async def test_resolved_secrets_are_scrubbed_from_then_on(store, sts):
    await write(store.url(), payload())
    redactor, stranger = Redactor(key=secrets.token_hex(16)), secrets.token_hex(8)
    assert [redactor.scrub(value) == value for value in [*sts.issued, stranger]] == [False, False, True]


async def test_our_calls_leave_nothing_in_the_debug_log_and_the_applications_do(store, sts, caplog):
    caplog.set_level(logging.DEBUG)
    async with S3Sink.from_url(store.url()) as sink:
        await sink.write(payload())
        store.answer(lambda: error(400, "ExpiredToken", {"Set-Cookie": f"{CANARY},=1"}))
        await failure(sink.write(payload()))
        sts.answer(lambda: error(403, "AccessDenied"))
        assert await failure(sink.write(payload())) == ("credentials", S3Hint.CREDENTIALS_FAILED)
        signatures = [seen.headers["authorization"].rpartition("=")[2] for seen in store.seen]
        assert [text for text in [*sts.issued, *signatures, CANARY, "web-identity"] if text in logged(caplog)] == []
        theirs = botocore.auth.SigV4Auth(Credentials("a", "b", "their-token"), "s3", "us-east-1")
        theirs.add_auth(AWSRequest("GET", store.endpoint))
    assert "their-token" in logged(caplog)


async def test_a_slow_credential_process_does_not_stall_the_loop(store, tmp_path, monkeypatch):
    """The process ends only once this loop has served its request. It gives credentials that are always due."""
    soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    keys = json.dumps({"Version": 1, "AccessKeyId": "process", "SecretAccessKey": "s", "Expiration": soon})
    async with ScriptedStore() as vault:
        vault.answer(lambda: web.Response(text=keys))
        host = vault.endpoint.removeprefix("http://")
        (tmp_path / "fetch.py").write_text(
            f"import http.client\nc = http.client.HTTPConnection({host!r}, timeout=20)"
            "\nc.request('GET', '/')\nprint(c.getresponse().read().decode())"
        )
        (tmp_path / "config").write_text(f"[profile lab]\ncredential_process = {sys.executable} {tmp_path}/fetch.py")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        async with S3Sink.from_url(store.url("profile=lab&conditional=yes")) as sink:
            at_open = len(vault.seen)
            await sink.write(payload())
        assert (len(vault.seen), last_key(store)) == (at_open + 1, "process")
