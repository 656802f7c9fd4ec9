"""Secrets that the process holds, and the names that announce one."""

import json
import re
from urllib.parse import quote, quote_plus

import pytest

from evalsinks.redaction.scrubbing import Scrubber, is_secret_name, remember_secret


@pytest.mark.parametrize(
    "name",
    """OPENAI_API_KEY apiKey x-api-key apikey db.password PGPASSWORD clientSecret HF_TOKEN token AWS_ACCESS_KEY_ID
    AWS_SECRET_ACCESS_KEY EVALSINKS_REDACTION_KEY Authorization set-cookie MYSQL_PWD DB_PASS SENTRY_DSN GITHUB_PAT
    SECRET_KEY_BASE OPENAI_API_KEY_2 api_keys id_token SLACK_WEBHOOK_URL AZURE_STORAGE_CONNECTION_STRING""".split(),  # noqa: SIM905
)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    """input_tokens gen_ai.usage.output_tokens token_count time_to_first_token eos_token TOKENIZERS_PARALLELISM author
    session_id key cache_key keyboard monkey secretary PWD OLDPWD pass pass_rate EVALSINKS_PASS_IF SSH_AUTH_SOCK
    PASSWORD_FILE secret_name TOKEN_URL routing_key s3_key""".split(),  # noqa: SIM905
)
def test_everyday_names(name):
    assert not is_secret_name(name)


def test_a_variable_set_later_is_masked_and_stays_masked(scrubber, monkeypatch):
    text = "used plum-orchard-9 today"
    masked = f"used {scrubber.marker('secret', 'plum-orchard-9')} today"
    assert scrubber.scrub(text) == text
    monkeypatch.setenv("VENDOR_TOKEN", "plum-orchard-9")
    assert scrubber.scrub(text) == masked
    monkeypatch.setenv("VENDOR_TOKEN", "pear-orchard-8")
    assert scrubber.scrub(text) == masked
    assert "pear" not in scrubber.scrub("pear-orchard-8")


@pytest.mark.parametrize("value", ["false", "a1b2", "123456789", "postgres", "/run/secrets/db", "~/.keys/a", "sa.json"])
def test_short_values_numbers_words_and_paths_are_not_secrets(scrubber, monkeypatch, value):
    monkeypatch.setenv("VENDOR_SECRET", value)
    assert scrubber.scrub(f"saw {value}") == f"saw {value}"


@pytest.mark.parametrize("value", ["/aB3dE5gH7j/K9mN1pQ2r", "correcthorsebattery", "caf\udce9-au-lait"])
def test_values_that_only_resemble_those_are(scrubber, monkeypatch, value):
    monkeypatch.setenv("VENDOR_SECRET", value)
    assert scrubber.scrub(value) == scrubber.marker("secret", value)


def test_other_variables_give_up_only_the_password_of_a_url(scrubber, monkeypatch):
    monkeypatch.setenv("DEPLOYMENT", "plum-orchard-9")
    monkeypatch.setenv("DATABASE_URL", "postgres://evals:pear%21orchard@db/runs")
    assert (
        scrubber.scrub("plum-orchard-9 pear!orchard") == f"plum-orchard-9 {scrubber.marker('secret', 'pear!orchard')}"
    )


def test_a_list_of_headers_gives_up_its_credentials(scrubber, monkeypatch):
    monkeypatch.setenv(
        "OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20plum-orchard,x-team=a1B2c3D4e5,x-org=evals-prod"
    )
    assert list(scrubber.changes(["plum-orchard", "a1B2c3D4e5", "evals-prod"])) == ["plum-orchard", "a1B2c3D4e5"]


@pytest.mark.parametrize("wrap", [str, json.dumps, repr, quote, quote_plus, lambda text: json.dumps(repr(text))])
def test_a_remembered_secret_is_masked_by_every_scrubber_in_any_spelling(scrubber, wrap):
    secret = 'plum "orchard"\\é&9'
    remember_secret(secret)
    for each in (scrubber, Scrubber(b"another")):
        assert not re.search("plum|orchard", each.scrub_credentials(wrap(secret)))


def test_a_value_too_short_to_tell_from_text_is_not_remembered(scrubber):
    for value in ("", "test", "testing", "1234567"):
        remember_secret(value)
    assert scrubber.scrub("testing 1234567") == "testing 1234567"


def test_the_latest_secrets_are_kept(scrubber):
    values = [f"plum-{number:04}-orchard" for number in range(1100)]
    for value in values:
        remember_secret(value)
        remember_secret(values[0])
    assert set(scrubber.changes(values)) == {values[0], *values[-1023:]}


def test_overlapping_secrets_leave_no_part(scrubber):
    remember_secret("plum-orchard")
    remember_secret("orchard-gate")
    assert scrubber.scrub("plum-orchard-gate") == scrubber.marker("secret", "plum-orchard-gate")
