import re
import subprocess
import sys
from pathlib import Path

import pytest

from evalsinks import encode
from evalsinks.analytics import outputs
from tests.analytics.helpers import read, run_of
from tests.cli.conftest import cli  # noqa: F401

# ruff: noqa: F811
EXAMPLES = Path(__file__).parents[2] / "examples"
ANSWERS = EXAMPLES / "answers.csv"


@pytest.fixture
def runs(tmp_path):
    for id, status in (("old", "pass"), ("new", "fail")):
        (tmp_path / f"{id}.json").write_bytes(encode(run_of({name: [status] for name in "abcde"}, id=id)))


def test_a_run_and_a_table_each_give_a_page(cli):
    assert cli("report", "run", "overview", "--data", EXAMPLES / "support-agent.json").status == 0
    result = cli("report", "run", "accuracy", "--data", ANSWERS, "--param", "threshold=0.7", "--out", "new/a.html")
    assert (result.status, result.out.splitlines()[-1]) == (0, "Wrote new/a.html")
    titles = [read(Path(name).read_bytes())["title"] for name in ("overview.html", "new/a.html")]
    assert titles == ["Overview", "Response accuracy"]


@pytest.mark.parametrize("like", [(), ("--from", "intents")])
def test_a_new_definition_works_and_is_listed(cli, like):
    assert cli("report", "new", "mine", *like, "--json").json == {"files": ["mine.py", "mine.csv"]}
    with Path("mine.py").open("a") as file:
        file.write("print('noise')\n")
    result = cli("report", "run", "mine", "--example", "--json")
    assert (result.status, result.json["reports"][0]["errors"]) == (0, [])
    assert {"overview", "healthcare", "mine.py"} <= {each["name"] for each in cli("report", "ls", "--json").json}
    assert "exists already" in cli("report", "new", "mine").err


def test_ls_shows_what_a_report_takes(cli):
    assert ["--param", "threshold", "=", "0.85"] in [
        line.split()[:4] for line in cli("report", "ls", "healthcare").out.splitlines()
    ]


def test_a_challenger_brings_the_comparison_and_the_page_goes_to_the_sinks(cli, runs):
    result = cli("report", "run", "overview", "--data", "old.json", "--challenger", "new.json", "--to", "out", "--json")
    assert result.json["reports"][1]["metrics"]["Change in pass rate"]["value"] == -100
    assert (result.status, result.json["delivery"]["ok"]) == (0, True)
    assert b"is worse than" in Path("out/dashboards/old-overview.html").read_bytes()


def test_export_has_the_rows_that_the_page_cuts(cli, runs, monkeypatch):
    monkeypatch.setattr(outputs, "GRID_ROWS", 2)
    assert cli("report", "run", "overview", "--data", "old.json", "--export", "all", "--out", "a.html").status == 0
    grid = read(Path("a.html").read_bytes())["rows"]
    assert (len(grid["rows"]), grid["total"], len(Path("all/assessments.csv").read_text().splitlines())) == (2, 5, 6)


def test_a_failing_report_still_gives_a_page_but_not_success(cli):
    result = cli("report", "run", "accuracy", "intents", "--data", ANSWERS)
    assert (result.status, Path("accuracy.html").exists()) == (2, True)
    assert "no column expected_intent" in result.err


def test_the_settings_file_gives_sent_reports_a_dashboard(cli, runs, blockbuster):
    blockbuster.deactivate()  # The definition is loaded as the command makes its router.
    Path("evalsinks.toml").write_text('dashboard = "overview"')
    assert cli("send", "old.json", "--config", "evalsinks.toml").status == 0
    assert Path("reports/dashboards/old.html").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["acuracy", "--example"], "did you mean accuracy"),
        (["accuracy"], "--data"),
        (["accuracy", "--data", "none.csv"], "none.csv: No such file"),
        (["accuracy", "--example", "--param", "threshold"], "NAME=VALUE"),
        (["accuracy", "--example", "--param", "threshold=70"], "at most 1"),
        (["accuracy", "--data", "old.json"], "no column output"),
        (["accuracy", "--example", "--show-content", "--to", "out"], "local page alone"),
        (["accuracy", "--example", "--show-content", "--json"], "local page alone"),
        (["accuracy", "--example", "--out", "s3://bucket/a.html"], "use --to"),
        (["overview", "--data", "old.json", "--out", "old.json"], "one of the inputs"),
        (["overview", "--data", "old.json", "--data", "old.json"], "given twice"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(cli, runs, arguments, expected):
    result = cli("report", "run", *arguments)
    assert (result.status, sorted(path.name for path in Path().iterdir())) == (2, ["new.json", "old.json"])
    assert expected in result.err


def test_a_missing_extra_gives_one_line():
    code = "import sys; sys.modules['duckdb'] = None; from evalsinks_service.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "report", "ls"], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert re.search(r"run: pip install .*\[analytics\]", result.stderr)
