import random

import pytest
from msgspec.structs import replace

from evalsinks import Redactor, Report, decode, encode
from evalsinks.delivery.runs.finalize import finalize
from evalsinks.delivery.runs.journal import JournalRow, RunState
from evalsinks.delivery.runs.membership import open_interval
from evalsinks.redaction import stamps
from evalsinks.report import codec, rules
from evalsinks.report.runs import RunHead, decode_manifest
from evalsinks.runtime.threads import Threads
from tests.support.reports import sample

HEAD = RunHead(id="r", suite="suite", target="target", started_at="2026-01-01T00:00:00Z")
ENDED = RunState(head=HEAD, is_owner=True, status="completed", ended_at="2026-01-01T01:00:00Z", stamp=2 * 10**18)


async def finalized(entries, **changes):
    """`entries` are samples in the order of adding, or pairs of a sample and whether it replaces."""
    entries = [entry if isinstance(entry, tuple) else (entry, False) for entry in entries]
    samples = rules.checked_samples(each for each, _ in entries)
    described = enumerate(zip(samples, entries, codec.encode_samples(samples), strict=True), 1)
    rows = sorted(
        (JournalRow.of(id, each, id * 1000, replaces, line) for id, (each, (_, replaces), line) in described),
        key=lambda row: (row.scenario, row.trial),
    )
    state, sent = replace(ENDED, evaluators=rules.revisions_of(samples, {}), **changes), []

    async def submit(payload, after):
        sent.append((payload, list(after)))
        return len(sent)

    result = await finalize(Redactor(key="k" * 16), state, rows, submit, Threads())
    assert decode_manifest(sent[-1][0].body) == result.manifest
    return result, sent


async def test_the_report_is_that_of_its_samples_and_run_json_comes_after_it():
    samples = [sample("b", evaluator="one"), sample("a", 1, evaluator="two", status="fail"), sample("a")]
    result, [(report, first), (manifest, second)] = await finalized(samples)
    names = {"id": "r", "suite": "suite", "target": "target", "started_at": HEAD.started_at, "ended_at": ENDED.ended_at}
    expected = Report.build(**names, samples=samples)
    assert (report.key, report.body, report.streamed, first) == ("r.json", encode(expected), True, [])
    assert (manifest.key, second, report.stamp, manifest.stamp) == ("runs/r/run.json", [1], ENDED.stamp, ENDED.stamp)
    assert (result.manifest.report, result.manifest.summary, result.conflicts) == (report.digest, expected.summary, [])


async def test_the_earliest_result_counts_unless_replaced_and_a_repeat_is_no_conflict():
    def scored(id, score):
        return sample(id, score=score)

    entries = [scored("a", 0.1), scored("a", 0.2), scored("b", 0.1), (scored("b", 0.2), True), (scored("b", 0.3), True)]
    result, [(report, _), _] = await finalized([*entries, scored("b", 0.4), scored("c", 0.1), scored("c", 0.1)])
    assert decode(report.body).samples == (scored("a", 0.1), scored("b", 0.3), scored("c", 0.1))
    assert (result.conflicts, result.manifest.conflicts) == ([("a", 0), ("b", 0)], 4)


@pytest.mark.parametrize("status", ["failed", "cancelled", "interrupted"])
async def test_a_partial_report_ranks_below_any_completed_one_or_is_withheld(status):
    _, [(report, _), (manifest, _)] = await finalized([sample()], status=status)
    assert report.rank < stamps.stamp_rank(stamps.EARLIEST) < stamps.stamp_rank(stamps.next_stamp())
    assert not stamps.is_partial(manifest.stamp)
    result, [(only, after)] = await finalized([sample()], status=status, publish_partial=False)
    assert (only.kind, after, result.manifest.report, result.manifest.summary.samples) == ("run", [], "", 1)


async def test_a_run_with_no_samples_has_an_empty_report():
    result, [(report, _), _] = await finalized([])
    assert (decode(report.body).samples, result.manifest.target) == ((), "target")


@pytest.mark.parametrize("seed", range(4))
async def test_parts_hold_every_sample_once_in_order_and_run_json_comes_after_all(monkeypatch, seed):
    monkeypatch.setattr(codec, "MAX_BYTES", 20_000)
    dice = random.Random(seed)
    samples = [sample(f"{dice.random()}", evaluator="j" * dice.choice([1, 50, 200])) for _ in range(120)]
    result, [*parts, (_, after)] = await finalized(samples)
    found = [each.scenario_id for part, _ in parts for each in decode(part.body).samples]
    assert (found, after) == (sorted(each.scenario_id for each in samples), list(range(1, len(parts) + 1)))
    assert [part.digest for part in result.manifest.parts] == [part.digest for part, _ in parts]
    assert (len(parts) > 2, result.manifest.summary.samples, result.manifest.report) == (True, 120, "")


@pytest.mark.parametrize(
    ("opened_later", "closed_later", "version"),
    [(0, 0, "run/v1"), (4, 0, "run/v1"), (60, 0, "run/v2"), (0, 1, "run/v2")],
)
async def test_run_json_says_when_it_was_open_only_if_it_was_given_other_times(opened_later, closed_later, version):
    began, closed = (1_767_225_600 + opened_later) * 10**9, (1_767_229_200 + closed_later) * 10**9
    result, _ = await finalized([sample()], began=began, closed=closed)
    assert result.manifest.version == version
    if version == "run/v2":
        assert open_interval(result.manifest) == (began, closed)
