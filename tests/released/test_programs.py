"""The programs of the release's manual and examples, and the names that its manual tells users to import."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from evalsinks import list_results_blocking, load_result_blocking
from tests.released.helpers import HERE, stored
from tests.released.named_sink import NamedSink, scheme_environment

# For each page: what its programs print, and the number of samples in each result that they leave in `reports`.
PAGES = {
    "README": ("completed True\n", [1]),
    "comparing": ("1 case got worse\n", []),
    "dashboards": ("'value': 0.5", [1]),
    "delivery": ("reports delivered 1 None\narchive delivered 1 None\n", [3]),
    "events": ("", []),
    "importing": ("", [2]),
    "opentelemetry": ("", []),
    "pydantic-evals": ("", [1, 2]),
    "reading": ("completed 4\ncompleted 4\n", [4]),
    "redaction": ("to support@example.com\n", []),
    "report-definitions": ("", []),
    "reports": ("", []),
    "runs": ("completed True\n", [2]),
    "scrubbing": (
        "postgres://evals:[password.vqsj.mgvcqgvrkgddbdtk]@db failed for [email.vqsj.jcpbjjtkvghbtnng]\n",
        [],
    ),
    "writing-a-sink": ("", []),
}
NAMES = {
    "evalsinks": """
        Assessment BlockingRouter ConversationExcerpt Delivery Diagnostic Evaluator Evidence Failure FileSink Finding
        Gate Hint HttpSink IncompleteRunError Measurement MessageIndex OTelSink OutboxFullError Outcome Payload
        Provenance Receipt RedactionError Redactor Reference Report ReportError Router Run RunInUseError S3Sink Sample
        Settings SettingsError Sink SinkError SinkStats StatusCount Store StructuredError StructuredOutput Summary
        Timing Tokens ToolOperation UnknownVersionError Usage compare decode encode list_results list_results_blocking
        load_result load_result_blocking""",
    "evalsinks.analytics": """
        AnalyticsError Column Dashboard DashboardDefinition Data Dataset Entry Frames Job Metric Parameter
        ReportDefinition estimates find_dashboard interval_chart literal load_data load_definition make_dashboard query
        similarity""",
    "evalsinks.delivery.sink": "made_progress",
    "evalsinks.destinations.reading": "NoSuchResultError open_results",
    "evalsinks.integrations.celery": "instrument",
    "evalsinks.integrations.importers": "ImportOptions NotResultsError read_reports read_results",
    "evalsinks.integrations.importers.writing": "write_imported",
    "evalsinks.integrations.logging": "EventHandler",
    "evalsinks.integrations.pydantic_evals": "record record_in",
    "evalsinks.integrations.structlog": "EventProcessor",
    "evalsinks.testing": "MemorySink SinkContract StoreContract example_report require_payload sealed",
}
# One process for a page's programs, since most of their time goes on importing.
RUN_EACH = "import runpy, sys\nfor path in sys.argv[1:]: runpy.run_path(path, run_name='__main__')"
KILLED_EVALS = """
import posix
from evalsinks import BlockingRouter, Sample
with BlockingRouter() as router, router.run(id="live", suite="s", target="t") as run:
    run.add(Sample(scenario_id="a", error=TimeoutError()))
    posix._exit(0)
"""


@pytest.fixture
def run(tmp_path):
    """Runs a command in a folder that has the release's `examples`."""
    (tmp_path / "examples").mkdir()
    for path in HERE.glob("examples/*.txt"):
        shutil.copyfile(path, tmp_path / "examples" / path.stem)

    def run(*command, status=0, **variables):
        env = {name: value for name, value in os.environ.items() if not name.startswith("INSPECT_")} | variables
        ended = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
        assert (ended.returncode, "Traceback" in ended.stderr) == (status, False), ended.stderr
        assert status or "evalsinks: " not in ended.stderr
        return ended.stdout

    return run


@pytest.mark.parametrize("module", NAMES)
def test_documented_names_import(module):
    imported = importlib.import_module(module)
    assert [name for name in NAMES[module].split() if not hasattr(imported, name)] == []


def test_every_frozen_program_is_run():
    assert {path.name.partition(".")[0] for path in HERE.glob("manual/*.txt")} == set(PAGES)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_programs_run_in_order(page, run, tmp_path):
    printed, samples = PAGES[page]
    assert printed in run(sys.executable, "-c", RUN_EACH, *sorted(HERE.glob(f"manual/{page}.*.py.txt")))
    (tmp_path / "reports").mkdir(exist_ok=True)
    assert sorted(entry.summary.samples for entry in list_results_blocking(tmp_path / "reports").entries) == samples


@pytest.mark.parametrize(
    "command",
    [
        "examples/import_results.py examples/scores.csv",
        "examples/pydantic_evaluation.py",
        "-m inspect_ai eval examples/inspect_task.py --display none --ctl-server false",
    ],
    ids=["import", "pydantic-evals", "inspect"],
)
def test_an_example_stores_one_pass_and_one_failure(command, run, tmp_path):
    run(sys.executable, *command.split(), EVALSINKS_TO="store", XDG_DATA_HOME=str(tmp_path / "data"))
    (entry,) = list_results_blocking(tmp_path / "store").entries
    samples = load_result_blocking(tmp_path / "store", entry.id).report.samples
    assert entry.status == "completed"
    assert {each.scenario_id: {a.status for a in each.assessments} for each in samples} == {
        "france": {"pass"},
        "peru": {"fail"},
    }


def test_the_events_example(run, tmp_path):
    run(sys.executable, "examples/worker_events.py")
    (path,) = tmp_path.glob("reports/events/*/*.jsonl")
    finished, late, skipped = (json.loads(line)["fields"] for line in path.read_text().splitlines())
    assert (finished["prompt"], late["args"]) == ("[withheld: content]", ["refund-18"])
    assert (skipped["reason"], skipped["owner"][:7]) == ("the queue is paused", "[email.")


def test_the_ci_script_saves_what_it_cannot_send_and_resends_it(run, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = scheme_environment(tmp_path) | {"PATH": path, "TMPDIR": str(tmp_path), "EVALSINKS_TO": "named://archive"}
    (sink := NamedSink(tmp_path, "archive")).set_faults({"": "unavailable"})
    run("sh", "examples/ci.sh", "run", sys.executable, "-c", KILLED_EVALS, status=3, DRAIN_SECONDS="0.5", **env)
    sink.set_faults({})
    run("sh", "examples/ci.sh", "resend", "undelivered.tar.gz", **env)
    assert stored(sink.folder, "live") == ("interrupted", {"a": "timeout"})
