import asyncio

import pytest

from evalsinks import Assessment, Sample, SinkError, decode
from evalsinks.integrations import live
from evalsinks.report.runs import decode_manifest

CANARY = "canary-of-private-text"


def sample(scenario_id):
    return Sample(scenario_id=scenario_id, assessments=[Assessment(evaluator="judge", status="pass")])


class Hung:
    name = "hung"

    async def write(self, payload):
        if payload.kind != "run":  # As the OpenTelemetry sink, which has no use for it.
            await asyncio.Event().wait()


class Refusing:
    name = "refusing"

    async def write(self, payload):
        raise SinkError("unavailable")


@pytest.mark.parametrize(("sink", "patience"), [(Hung(), "_PATIENCE_IF_SILENT"), (Refusing(), "_PATIENCE_IF_REFUSING")])
async def test_closing_waits_for_a_sink_that_is_up_but_not_for_one_that_is_down(
    tmp_path, monkeypatch, caplog, sink, patience
):
    for name in ("_PATIENCE_IF_SILENT", "_PATIENCE_IF_REFUSING"):
        monkeypatch.setattr(live, name, 1 if name == patience else 3600)
    recorder = live.Recorder([sink, tmp_path])
    recorder.start("run", suite="s", target="t")
    recorder.add("run", lambda: [sample("a")])
    recorder.end("run", "completed")
    await recorder.close()
    assert len(decode((tmp_path / "run.json").read_bytes()).samples) == 1
    assert "still pending" in caplog.text
    assert ("not answering" in caplog.text) == (sink.name == "hung")


async def test_a_bad_sample_costs_only_itself_and_a_run_left_open_is_cancelled(tmp_path, caplog):
    def broken():
        raise ValueError(CANARY)

    recorder = live.Recorder(tmp_path)
    recorder.start("run", suite="s", target="t")
    for make in (lambda: [sample("a"), sample("")], broken, lambda: [sample("b")]):
        recorder.add("run", make)
    await recorder.close()
    assert [each.scenario_id for each in decode((tmp_path / "run.json").read_bytes()).samples] == ["a", "b"]
    assert decode_manifest((tmp_path / "runs/run/run.json").read_bytes()).status == "cancelled"
    assert caplog.text.count("a sample could not be recorded") == 2
    assert CANARY not in caplog.text
