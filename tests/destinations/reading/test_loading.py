import asyncio
import os

import pytest

from evalsinks import BlockingRouter, Redactor, ReportError, Router, SettingsError, encode
from evalsinks.destinations.reading import (
    NoSuchResultError,
    list_results_blocking,
    load_result,
    load_result_blocking,
    open_results,
)
from evalsinks.report import codec, runs
from tests.destinations.reading.helpers import report, sample

RUN = {"id": "nightly", "suite": "support", "target": "agent-7"}


def scenarios(result):
    return [each.scenario_id for each in result.report.samples]


def write(folder, written):
    with BlockingRouter(folder) as router:
        router.write_report(written)


def run_to_end(folder, names, *, fail=False, **options):
    with BlockingRouter(folder) as router:
        try:
            with router.run(**RUN, **options) as run:
                for name in names:
                    run.add(sample(name))
                if fail:
                    raise LookupError
        except LookupError:
            pass


def put_batch(folder, name, added, *samples, target="agent-7"):
    head = runs.RunHead(id="nightly", suite="support", target=target, started_at="2026-03-01T10:00:00Z")
    (folder / "runs/nightly").mkdir(parents=True, exist_ok=True)
    body = runs.encode_batch(head, [added] * len(samples), codec.encode_samples(samples))
    (folder / f"runs/nightly/{name}.jsonl").write_bytes(body)


async def until_stored(results, wanted):
    async with asyncio.timeout(60):
        while True:
            try:
                result = await results.load("nightly")
                if result.status == "running" and wanted in scenarios(result):
                    return result
            except NoSuchResultError:
                pass
            await asyncio.sleep(0.02)


def test_a_plain_report_comes_back_as_it_was_written(tmp_path):
    written = report(sample("a"), sample("b", "fail"))
    write(tmp_path, written)
    result = load_result_blocking(tmp_path, "nightly")
    assert (result.status, result.report, result.entry.summary) == ("completed", written, written.summary)


async def test_the_blocking_calls_work_inside_a_running_loop(tmp_path, blockbuster):
    blockbuster.deactivate()
    assert list_results_blocking(tmp_path).entries == []


def test_an_unknown_id_and_a_sink_that_cannot_be_read(tmp_path):
    write(tmp_path, report(sample("a"), id="nightly.json-2"))
    with pytest.raises(NoSuchResultError):
        load_result_blocking(tmp_path, "nightly")
    with pytest.raises(ReportError, match="one file name"):
        load_result_blocking(tmp_path, "../nightly")
    with pytest.raises(SettingsError, match="folder or a bucket"):
        load_result_blocking("otlp+http://127.0.0.1:1", "nightly")


def test_a_run_that_failed_keeps_its_status_until_a_plain_report_replaces_it(tmp_path):
    run_to_end(tmp_path, "ab", fail=True)
    result = load_result_blocking(tmp_path, "nightly")
    assert (result.status, scenarios(result)) == ("failed", ["a", "b"])
    write(tmp_path, report(sample("z")))
    result = load_result_blocking(tmp_path, "nightly")
    assert (result.status, scenarios(result)) == ("completed", ["z"])


def test_a_withheld_report_is_not_confused_with_the_one_before_it(tmp_path):
    run_to_end(tmp_path, "a", fail=True)
    run_to_end(tmp_path, "b", fail=True, publish_partial=False)
    result = load_result_blocking(tmp_path, "nightly")
    assert (result.status, result.entry.source, scenarios(result)) == ("failed", "batches", ["a", "b"])
    write(tmp_path, report(sample("new")))
    assert scenarios(load_result_blocking(tmp_path, "nightly")) == ["new"]
    run_to_end(tmp_path, "c", fail=True, publish_partial=False)
    result = load_result_blocking(tmp_path, "nightly")
    assert (result.status, scenarios(result), result.entry.later_status) == ("completed", ["new"], "failed")


@pytest.mark.parametrize(("first_failed", "expected"), [(True, ["a", "b"]), (False, ["b"])], ids=["resumed", "rerun"])
async def test_a_run_under_way_again_hides_its_earlier_report(tmp_path, first_failed, expected):
    await asyncio.to_thread(run_to_end, tmp_path, "a", fail=first_failed)
    async with open_results(tmp_path) as results:
        async with Router(tmp_path) as router, router.run(**RUN) as run:
            await run.add(sample("b"))
            assert scenarios(await until_stored(results, "b")) == expected
        result = await results.load("nightly")
    assert (result.status, scenarios(result)) == ("completed", expected)


def test_a_partial_report_that_arrives_before_run_json_is_not_taken_for_complete(tmp_path):
    run_to_end(tmp_path, "ab", fail=True)
    manifest = tmp_path / "runs/nightly/run.json"
    ended = runs.decode_manifest(manifest.read_bytes())
    manifest.write_bytes(manifest.read_bytes().replace(ended.report.encode(), b"").replace(b"failed", b"running"))
    os.utime(tmp_path / "nightly.json", (2**32, 2**32))
    assert load_result_blocking(tmp_path, "nightly").status == "running"
    manifest.unlink()
    assert load_result_blocking(tmp_path, "nightly").status == "running"


def test_a_run_whose_report_is_gone_is_an_error(tmp_path):
    run_to_end(tmp_path, "a")
    (tmp_path / "nightly.json").unlink()
    with pytest.raises(ReportError, match="report is missing"):
        load_result_blocking(tmp_path, "nightly")


def test_workers_batches_count_each_sample_once_and_the_earliest_wins(tmp_path):
    put_batch(tmp_path, "aa-000001", 2000, sample("a", "fail"), sample("b"))
    put_batch(tmp_path, "bb-000001", 1000, sample("a", "pass"), sample("b"), sample("c", evaluator="exact"))
    result = load_result_blocking(tmp_path, "nightly")
    assert (result.status, scenarios(result), result.entry.summary.samples) == ("running", ["a", "b", "c"], 3)
    assert [each.status for each in result.report.samples[0].assessments] == ["skipped", "pass"]


def test_workers_that_disagree_are_refused(tmp_path):
    for key in "ab":
        put_batch(tmp_path, f"{key}-000001", 1000, sample(Redactor(key=key * 32).scrub("ann@corp-mail.com")))
    with pytest.raises(ReportError, match="EVALSINKS_REDACTION_KEY"):
        load_result_blocking(tmp_path, "nightly")
    put_batch(tmp_path, "b-000001", 1000, sample("b"), target="another")
    with pytest.raises(ReportError, match="disagree"):
        load_result_blocking(tmp_path, "nightly")


async def test_parts_are_joined_or_read_one_by_one_and_none_may_be_missing(tmp_path, monkeypatch):
    names = [f"case-{number:03d}" for number in range(200)]
    with monkeypatch.context() as patch:
        patch.setattr(codec, "MAX_BYTES", 16_000)
        await asyncio.to_thread(run_to_end, tmp_path, names)
    async with open_results(tmp_path) as results:
        entry, parts = await results.load_parts("nightly")
        sizes = [len(part.samples) async for part in parts]
    assert (entry.source, len(sizes) > 2, sum(sizes)) == ("parts", True, 200)
    result = await load_result(tmp_path, "nightly")
    assert (result.status, scenarios(result), result.report.summary) == ("completed", names, entry.summary)

    part = next((tmp_path / "runs/nightly/parts").iterdir())
    part.write_bytes(encode(report(sample("other"))))
    with pytest.raises(ReportError, match=r"part \d+ of \d+ of the run is damaged"):
        await load_result(tmp_path, "nightly")
    part.unlink()
    with pytest.raises(ReportError, match=r"part \d+ of \d+ of the run is missing"):
        await load_result(tmp_path, "nightly")


async def test_a_run_whose_target_always_failed_is_still_listed_under_that_target(tmp_path):
    async with Router(tmp_path) as router, router.run("run", suite="s", target="agent-7") as run:
        await run.add(sample("a", "timeout"))
    assert (await load_result(tmp_path, "run")).entry.target == "agent-7"
