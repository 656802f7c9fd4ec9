"""Projects that share a state folder and an address, and differ in their keys."""

import asyncio
import re
import secrets

import pytest

from evalsinks import OTelSink, Redactor, Router, SettingsError
from evalsinks.api.sinks import StoredSinks
from evalsinks.delivery.addresses import REPLACED_VARIABLE
from evalsinks.delivery.groups import all_groups
from evalsinks.testing import example_report
from tests.support.otlp import Answer, attributes

REDACTOR = Redactor(key="a key that is long enough")


@pytest.fixture
def project(receiver, tmp_path, monkeypatch):
    """Runs a program with this key, which sends a report with this id. The destination takes it only if `is_up`."""

    async def run(key, id, *, is_up=True):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"x-api-key={key}" if key else "")
        receiver.always(Answer(200 if is_up else 401))
        async with Router(receiver.url, state_dir=tmp_path, drain_timeout=10 if is_up else 0) as router:
            await router.write_report(example_report(id))

    return run


def accepted_runs(receiver, describe):
    accepted = [request for request in receiver.of("traces") if request.accepted]
    return {attributes(span)["evalsinks.run.id"]: describe(request) for request in accepted for span in request.records}


def keys_by_run(receiver):
    return accepted_runs(receiver, lambda request: request.headers["x-api-key"])


def new_key():
    return secrets.token_hex(16)


async def test_a_backlog_goes_only_with_the_key_that_it_was_meant_for(project, receiver, tmp_path):
    ours, theirs = new_key(), new_key()
    await project(ours, "ours", is_up=False)
    ((_, group),) = await asyncio.to_thread(list, all_groups(tmp_path))
    assert not StoredSinks([group], REDACTOR).out_of_reach
    await project(theirs, "theirs")
    assert StoredSinks([group], REDACTOR).out_of_reach
    assert not any(ours.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    await project(ours, "later")

    assert keys_by_run(receiver) == {"theirs": theirs, "ours": ours, "later": ours}


@pytest.mark.parametrize("has_key", [True, False])
async def test_a_replaced_key_is_told_how_to_take_the_backlog(project, receiver, monkeypatch, caplog, has_key):
    old, new = has_key and new_key(), new_key()
    await project(old, "stranded", is_up=False)
    await project(new, "first")
    assert keys_by_run(receiver) == {"first": new}

    (pair,) = re.findall(rf"{REPLACED_VARIABLE}=(\S+)", caplog.text)
    monkeypatch.setenv(REPLACED_VARIABLE, pair)
    await project(other := new_key(), "another-projects")
    await project(new, "second")
    assert keys_by_run(receiver) == {"first": new, "another-projects": other, "stranded": new, "second": new}


async def test_nothing_is_said_of_a_project_that_has_no_backlog(project, caplog):
    await project(new_key(), "first")
    await project(new_key(), "second")
    assert REPLACED_VARIABLE not in caplog.text


def test_a_malformed_list_of_replaced_keys_is_refused_unquoted(monkeypatch):
    monkeypatch.setenv(REPLACED_VARIABLE, key := new_key())
    with pytest.raises(SettingsError, match="old:new") as caught:
        Router(OTelSink("otlp+http://127.0.0.1:1"))
    assert key not in str(caught.value)


@pytest.mark.parametrize("folders", [(["a"], ["b"]), ([], [])], ids=["other sinks", "the same names"])
async def test_a_named_sinks_backlog_goes_only_to_the_path_that_it_was_meant_for(receiver, tmp_path, folders):
    ours, theirs = secrets.token_hex(24), secrets.token_hex(24)

    async def run(token, id, folders, *, is_up=True):
        receiver.always(Answer(200 if is_up else 401))
        sinks = [OTelSink(f"{receiver.url}/{token}", name="otel"), *(tmp_path / name for name in folders)]
        async with Router(sinks, state_dir=tmp_path / "state", drain_timeout=10 if is_up else 0) as router:
            await router.write_report(example_report(id))

    await run(ours, "ours", folders[0], is_up=False)
    await run(theirs, "theirs", folders[1])
    assert accepted_runs(receiver, lambda request: theirs in request.path) == {"theirs": True}
    await run(ours, "later", ["c"])
    assert accepted_runs(receiver, lambda request: ours in request.path) == {
        "theirs": False,
        "ours": True,
        "later": True,
    }


async def test_a_backlog_stored_under_a_name_alone_goes_only_to_the_same_set_of_sinks(receiver, tmp_path):
    url, state = f"{receiver.url}/{secrets.token_hex(24)}", tmp_path / "state"
    as_released = OTelSink(url, name="otel")
    vars(as_released).pop("withheld_url", None)
    receiver.always(Answer(401))
    async with Router([as_released, tmp_path / "a"], state_dir=state, drain_timeout=0) as router:
        await router.write_report(example_report("old"))
    receiver.always(Answer())
    for folder, expected in [("b", set()), ("a", {"old"})]:
        async with Router([OTelSink(url, name="otel"), tmp_path / folder], state_dir=state):
            pass
        assert set(accepted_runs(receiver, id)) == expected


@pytest.mark.parametrize("name", ["openinference.project.name", "model_id", "deployment.environment.name"])
async def test_a_backlog_goes_only_to_its_resources_project_from_any_pod(project, receiver, monkeypatch, name):
    for id, value, is_up in [("stranded", "alpha", False), ("theirs", "beta", True), ("later", "alpha", True)]:
        monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", f"{name}={value},k8s.pod.name={id},service.version={id}")
        await project("", id, is_up=is_up)
    sent = accepted_runs(receiver, lambda request: request.resource[name])
    assert sent == {"theirs": "beta", "stranded": "alpha", "later": "alpha"}


async def test_a_backlog_stored_without_a_project_is_handed_over(project, receiver, monkeypatch, caplog):
    await project("", "stranded", is_up=False)
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "openinference.project.name=alpha")
    await project("", "first")
    (pair,) = re.findall(rf"{REPLACED_VARIABLE}=(\S+)", caplog.text)
    monkeypatch.setenv(REPLACED_VARIABLE, pair)
    await project("", "second")
    assert set(accepted_runs(receiver, id)) == {"first", "stranded", "second"}


def test_other_attributes_leave_the_audience_in_its_stored_form():
    assert OTelSink("otlp+http://127.0.0.1:1", resource={"host.name": "a"}).audience == "('evalsinks', [])"
