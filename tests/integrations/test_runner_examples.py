import asyncio
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from evalsinks import decode, load_result_blocking
from tests.integrations.importers.helpers import cases
from tests.integrations.inspect_helpers import ROOT, environment


def run_script(script):
    """In this process, which has imported the libraries already, and on a thread whose event loop is closed after."""

    def run():
        with asyncio.Runner():
            runpy.run_path(script)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


@pytest.mark.parametrize("command", ["pydantic_evaluation.py", "import_results.py scores.csv"])
def test_the_example_stores_one_pass_and_one_failure(tmp_path, monkeypatch, command):
    monkeypatch.setenv("EVALSINKS_TO", str(tmp_path))
    monkeypatch.setattr(sys, "argv", [str(ROOT / "examples" / name) for name in command.split()])
    run_script(sys.argv[0])
    (path,) = tmp_path.glob("*.json")
    statuses = {each.scenario_id: {a.status for a in each.assessments} for each in decode(path.read_bytes()).samples}
    assert statuses == {"france": {"pass"}, "peru": {"fail"}}


def test_the_inspect_command_streams_to_a_bucket_and_a_collector_with_the_users_patterns(tmp_path, bucket, collector):
    (config := tmp_path / "evalsinks.toml").write_text("[redaction]\npatterns = { country = 'peru' }")
    variables = {"EVALSINKS_TO": f"{bucket.url('evals')},otlp:", "OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint}
    variables |= {"EVALSINKS_CONFIG": str(config), "INSPECT_LOG_DIR": str(tmp_path / "logs")}
    command = "-m inspect_ai eval examples/inspect_task.py --display none --ctl-server false"
    env = environment(tmp_path, **variables, **bucket.server.environment)
    subprocess.run([sys.executable, *command.split()], cwd=ROOT, env=env, check=True)

    objects = bucket.objects()
    (key,) = (key for key in objects if key.count("/") == 1)
    result = load_result_blocking(bucket.url("evals"), decode(objects[key]).id)
    found = {scenario.partition(".")[0]: case for (scenario, _), case in cases(result.report).items()}
    assert found == {"france": {"includes": ("pass", 1)}, "[country": {"includes": ("fail", 0)}}
    assert result.status == "completed"
    receiver = collector.receiver
    receiver.wait_for(lambda: len(receiver.logs) >= 2 and receiver.total("evalsinks.samples") == 2)
    assert b"france" in receiver.bodies
    assert b"peru" not in receiver.bodies + b"".join(objects.values())
