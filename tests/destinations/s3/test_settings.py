import os
import re
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import pytest

from evalsinks import S3Sink, SettingsError, Store
from evalsinks.destinations.s3 import S3Hint
from evalsinks.destinations.urls import sink_from_url
from evalsinks.report.kinds import KINDS
from tests.destinations.s3.helpers import failure, payload, write

LOCAL = "http://127.0.0.1:9000"


def test_making_a_sink_loads_no_heavy_library():
    code = (
        f"import sys, evalsinks; evalsinks.S3Sink.from_url('s3://evals/a?endpoint={LOCAL}&ca_bundle=/missing');"
        "print([name for name in sys.modules if name.startswith(('boto', 'aioboto', 'aiohttp'))])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize("url", ["s3://evals", "s3://evals/a/b%20c", f"s3://evals/nightly?endpoint={LOCAL}"])
def test_the_name_is_the_plain_url(url):
    sink = sink_from_url(url)
    assert isinstance(sink, Store)
    assert sink.name == url


def test_a_name_can_be_given():
    assert S3Sink("evals", name="archive").name == S3Sink.from_url("s3://evals?name=archive").name == "archive"


def test_the_url_carries_every_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"region": "eu-west-1", "profile": "a b", "addressing": "path", "sse": "aws:kms", "kms_key": "alias/k"}
    sink = S3Sink("evals", "/é?#%+/", ca_bundle="c&a.pem", storage_class="GLACIER_IR", conditional="no", **options)
    monkeypatch.chdir("/")
    assert S3Sink.from_url(sink.url)._settings == sink._settings
    assert (sink._settings.ca_bundle, sink._settings.prefix) == (str(tmp_path / "c&a.pem"), "é?#%+")


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
async def test_the_url_reaches_the_same_place_from_another_environment(store, monkeypatch, variable):
    monkeypatch.setenv(variable, store.endpoint)
    url = S3Sink("evals").url
    monkeypatch.setenv(variable, "http://127.0.0.1:1")
    await write(url, payload())
    assert list(store.objects()) == ["nightly.json"]


@pytest.mark.parametrize("setting", ["endpoint_url = {}", "services = s\n[services s]\ns3 =\n  endpoint_url = {}"])
async def test_a_profiles_endpoint_is_pinned_too(store, tmp_path, monkeypatch, setting):
    (tmp_path / "config").write_text(f"[profile lab]\n{setting.format(store.endpoint)}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    url = S3Sink("evals").url
    monkeypatch.delenv("AWS_PROFILE")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    await write(url, payload())
    assert list(store.objects()) == ["nightly.json"]


async def test_with_no_endpoint_the_address_is_left_to_the_client_and_not_to_the_environment(keys, monkeypatch):
    sink, asked = S3Sink("evals", region="eu-west-1"), []

    def make_none(session, service, region, *, endpoint_url, config, **_):
        asked.append((region, endpoint_url, config.ignore_configured_endpoint_urls))
        raise ValueError

    monkeypatch.setattr("aiobotocore.session.AioSession.create_client", make_none)
    monkeypatch.setenv("AWS_ENDPOINT_URL", LOCAL)
    await failure(sink.__aenter__())
    assert asked == [("eu-west-1", None, True)]


@pytest.mark.parametrize(("option", "host"), [("", "localhost:1"), ("addressing=virtual", "evals.localhost:1")])
async def test_the_bucket_can_be_in_the_host_name(store, monkeypatch, option, host):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", store.endpoint)
    await write(f"s3://evals?region=auto&endpoint=http://localhost:1/&{option}", payload())
    assert {seen.headers["host"] for seen in store.seen} == {host}


async def test_settings_that_the_endpoint_rules_refuse_fail_at_open(store, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[default]\ns3 =\n  use_accelerate_endpoint = true")  # Not with an endpoint.
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert await failure(S3Sink.from_url(store.url()).__aenter__()) == ("misconfigured", S3Hint.BAD_CONFIG)


def test_it_takes_every_kind_and_only_the_endpoint_says_where_it_writes():
    sink = S3Sink("evals", endpoint=LOCAL, region="eu-west-1", compression="gzip", storage_class="GLACIER_IR")
    assert sink.accepts == KINDS.keys()
    assert parse_qs(urlsplit(sink.url).query).keys() - sink.transport_options == {"endpoint"}
    assert "profile" not in sink.transport_options


@pytest.mark.parametrize(
    "url",
    [
        "s3://",
        "s3:///canary",
        "s3://canary:9000/evals",
        "s3://key:canary@evals",
        "s3://evals/canary/../b",
        "s3://evals/canary//b",
        "s3://evals/canary%00",
        "s3://evals/canary%ff",
        "s3://evals/" + "canary" * 100,
        "s3://evals?secret=canary",
        "s3://evals?endpoint=",
        "s3://evals?endpoint=canary:9000",
        "s3://evals?endpoint=http://key:canary@127.0.0.1",
        "s3://evals?endpoint=http://127.0.0.1/%3Ftoken=canary",
        "s3://evals?endpoint=http://canary:99999",
        "s3://evals?region=canary.example/",
        "s3://evals?sse=canary",
        "s3://evals?sse=AES256&kms_key=canary",
        "s3://evals?kms_key=canary%0d%0a",
        "s3://evals?storage_class=canary",
        "s3://evals?conditional=canary",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(SettingsError) as caught:
        S3Sink.from_url(url)
    assert "canary" not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        (f"endpoint={LOCAL}&profile=missing", S3Hint.BAD_CONFIG),
        ("endpoint=https://127.0.0.1:1&ca_bundle=/missing", S3Hint.BAD_CA_BUNDLE),
        (f"endpoint=https://127.0.0.1:1&ca_bundle={os.devnull}", S3Hint.BAD_CA_BUNDLE),
    ],
)
async def test_settings_that_need_a_file_fail_at_open(keys, options, hint):
    assert await failure(S3Sink.from_url(f"s3://evals?{options}").__aenter__()) == ("misconfigured", hint)


def test_a_gs_url_is_given_a_form_that_is_accepted():
    with pytest.raises(SettingsError, match="untested") as caught:
        sink_from_url("gs://canary/a")
    [form] = re.findall(r"s3://\S+", str(caught.value))
    assert "endpoint=https://storage.googleapis.com" in sink_from_url(form).url
    assert "canary" not in str(caught.value)


def test_an_az_url_is_told_what_to_do():
    with pytest.raises(SettingsError, match=r"Azure.*write to a folder") as caught:
        sink_from_url("az://canary/a")
    assert "canary" not in str(caught.value)
