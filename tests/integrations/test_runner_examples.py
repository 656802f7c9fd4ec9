import subprocess
import sys

import pytest

from evalsinks import decode
from tests.integrations.inspect_helpers import ROOT, environment

INSPECT = "-m inspect_ai eval examples/inspect_task.py --display none --ctl-server false"


@pytest.mark.parametrize(
    "command", [INSPECT, "examples/pydantic_evaluation.py", "examples/import_results.py examples/scores.csv"]
)
def test_the_example_stores_one_pass_and_one_failure(tmp_path, command):
    variables = {"EVALSINKS_TO": str(tmp_path / "reports"), "INSPECT_LOG_DIR": str(tmp_path / "logs")}
    subprocess.run([sys.executable, *command.split()], cwd=ROOT, env=environment(tmp_path, **variables), check=True)
    (path,) = (tmp_path / "reports").glob("*.json")
    statuses = {each.scenario_id: {a.status for a in each.assessments} for each in decode(path.read_bytes()).samples}
    assert statuses == {"france": {"pass"}, "peru": {"fail"}}
