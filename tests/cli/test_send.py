import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from evalsinks import BlockingRouter, decode, encode, load_result_blocking
from evalsinks.testing import example_report
from tests.support.reports import report_of, sample
from tests.support.secrets import api_key
from tests.support.servers import free_port

EXAMPLE = Path(__file__).parents[2] / "examples" / "support-agent.json"


def write(name, report=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(encode(report or example_report(Path(name).stem)))


def test_the_main_job_reaches_a_folder_a_bucket_and_a_collector(cli, bucket, receiver):
    result = cli("send", EXAMPLE, "--to", "reports", "--to", bucket.url("nightly"), "--to", receiver.url)
    assert (result.status, result.err) == (0, "")
    assert [line.split()[:2] for line in result.out.splitlines()[2:]] == [
        [sink, "delivered"] for sink in ("reports", bucket.url("nightly"), receiver.url)
    ]
    stored = Path("reports/support-agent.json").read_bytes()
    assert bucket.objects() == {"nightly/support-agent.json": stored}
    assert (b"customer@example.com" in EXAMPLE.read_bytes(), b"customer@" in stored) == (True, False)
    assert len(receiver.accepted("logs")) == 9


def test_with_no_sink_named_it_writes_to_reports_and_reads_standard_input(cli):
    result = cli("send", "-", "--json", stdin=encode(example_report()))
    assert result.json["reports"][0]["outcomes"] == {
        "reports": {"state": "delivered", "attempts": 1, "error": None, "notes": []}
    }
    assert decode(Path("reports/example.json").read_bytes()) == example_report()


def test_one_bad_file_is_named_and_the_others_are_sent(cli):
    write("in/a.json")
    write("in/deep/b.json")
    write("in/slash.json", example_report("a/b"))
    Path("in/bad.json").write_bytes(encode(example_report()).replace(b'"pass"', b'"private"', 1))
    result = cli("send", "in", "missing.json")
    assert (result.status, sorted(os.listdir("reports"))) == (2, ["a.json", "b.json"])
    assert [line.split(": ")[1] for line in result.err.splitlines()] == ["in/bad.json", "in/slash.json", "missing.json"]
    assert "samples[0].assessments[0].status" in result.err
    assert "private" not in result.err
    assert "delivered 2 of 2" in result.out


def test_sending_a_store_leaves_out_its_superseded_reports(cli):
    for score in (0.1, 0.9):
        cli("send", "-", stdin=encode(example_report(score=score)))
    write("reports/runs/mine.json")
    assert [each["id"] for each in cli("send", "reports", "--to", "copy", "--json").json["reports"]] == [
        "example",
        "mine",
    ]
    assert decode(Path("copy/example.json").read_bytes()) == example_report(score=0.9)


def test_a_sink_that_is_down_gives_status_3_and_the_rest_are_served(cli):
    result = cli(
        "send", EXAMPLE, "--to", "reports", "--to", f"otlp+http://127.0.0.1:{free_port()}", "--wait", 2, "--json"
    )
    assert (result.status, result.json["ok"]) == (3, False)
    assert [outcome["state"] for outcome in result.json["reports"][0]["outcomes"].values()] == ["delivered", "pending"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"version":"report/v1","report":{"id":"' + b"x" * (65 << 20), "64 MiB"),
        (b'{"version":"report/v1","report":' + b"[" * 1_000_000, "nested"),
        (b'{"version":"report/v9","report":{}}', "version"),
        (b"", "empty"),
    ],
    ids=["large", "nested", "version", "empty"],
)
@pytest.mark.parametrize("command", ["send", "validate", "redact"])
def test_unusable_input_is_refused_with_its_cause(cli, command, content, cause):
    result = cli(command, "-", stdin=content)
    assert (result.status, cause in result.err, os.listdir()) == (2, True, [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_as_windows_saves_it_is_the_same_report(cli, encoding):
    Path("saved.json").write_text(EXAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert cli("redact", "saved.json").out == cli("redact", EXAMPLE).out != ""


@pytest.mark.parametrize(
    "url", ["s4://bucket/{}", "s3://user:{}@bucket", "s3://bucket?secret={}", "otlp+http://host:{}"]
)
def test_a_wrong_url_is_one_line_that_quotes_none_of_it(cli, url):
    result = cli("send", EXAMPLE, "--to", url.format("hunter2"))
    assert (result.status, result.err.count("\n"), "hunter2" in result.err) == (2, 1, False)


def test_names_cannot_inject_escapes_markup_or_leak_keys(cli):
    write(name := f"\x1b[31m[red]{api_key()[:60]}.json", example_report("[bold]id"))
    result = cli("validate", name)
    assert (result.status, "\x1b" in result.out, api_key()[20:60] in result.out) == (0, False, False)
    assert "[red]" in result.out
    assert "[bold]id" in result.out


def test_validate_sends_nothing(cli):
    result = cli("validate", EXAMPLE, "--json")
    assert (result.status, result.json["reports"][0]["samples"], os.listdir()) == (0, 4, [])


def test_redact_previews_exactly_what_send_stores(cli):
    preview = cli("redact", EXAMPLE)
    assert (os.listdir(), "masked 1 email" in preview.err) == ([], True)
    cli("send", EXAMPLE)
    assert preview.out == Path("reports/support-agent.json").read_text()
    assert cli("redact", EXAMPLE, "--json").json["reports"][0]["document"] == json.loads(preview.out)


def test_check_says_what_is_wrong_with_each_sink_and_stores_nothing(cli, bucket, s3_server, receiver):
    Path("file").touch()
    sinks = ["reports", "file/reports", bucket.url(), s3_server.url("no-such-bucket"), receiver.url]
    result = cli("check", *sinks, "--json", "--wait", 60)
    assert [sink["ok"] for sink in result.json["sinks"].values()] == [True, False, True, False, True]
    assert (result.status, os.listdir(), bucket.objects()) == (3, ["file"], {})
    assert "stands where a folder is needed" in cli("check", "--to", "file/reports").out
    assert cli("check").status == 0


def test_a_fault_of_ours_shows_no_exception_text(cli, monkeypatch):
    def broken(*arguments):
        raise KeyError("pri" + "vate")

    monkeypatch.setattr("evalsinks_service.cli.inputs.read_results", lambda *a, **k: broken())
    result = cli("validate", EXAMPLE)
    assert (result.status, "KeyError" in result.err, "private" in result.err) == (70, True, False)


def test_long_work_shows_a_progress_bar_on_a_terminal(tmp_path):
    screen, terminal = pty.openpty()
    arguments = ["send", EXAMPLE, "--to", f"otlp+http://127.0.0.1:{free_port()}", "--wait", "1.5"]
    with subprocess.Popen(
        [sys.executable, "-m", "evalsinks_service", *arguments],
        stderr=terminal,
        stdout=subprocess.DEVNULL,
        env={**os.environ, "TERM": "xterm"},
    ) as process:
        shown = b""
        while b"still pending" not in shown:
            shown += os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)
    assert (process.returncode, b"Sending" in shown, b"0/1" in shown) == (3, True, True)


def test_a_file_is_not_overwritten_with_its_own_redacted_form(cli):
    Path("reports").mkdir()
    Path("reports/support-agent.json").write_bytes(EXAMPLE.read_bytes())
    result = cli("send", "reports/support-agent.json")
    assert (result.status, "overwrite" in result.err, os.listdir("reports")) == (2, True, ["support-agent.json"])
    write("reports/clean.json")
    assert cli("send", "reports/clean.json").status == 0


def test_what_is_neither_delivered_nor_kept_is_shown_as_such(cli):
    Path("file").touch()
    result = cli("send", EXAMPLE, "--to", "file/out", "--state-dir", "file/state", "--wait", 0)
    assert (result.status, "NOT KEPT" in result.out) == (3, True)


def test_a_closed_pipe_changes_nothing_and_ctrl_c_says_what_was_not_accepted(tmp_path):
    command = [sys.executable, "-m", "evalsinks_service", "send", EXAMPLE]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    with subprocess.Popen(
        [*command, "-", "--to", "out"], cwd=tmp_path, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        while not (tmp_path / "out" / "support-agent.json").exists():
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), b"1 of 2 files not accepted" in process.stderr.read()) == (130, True)


def test_the_environment_can_name_the_settings_file_and_a_bad_pattern_is_one_line(cli, monkeypatch):
    monkeypatch.setenv("EVALSINKS_CONFIG", "evalsinks.toml")
    Path("evalsinks.toml").write_text('[redaction]\npatterns = { ticket = "(" }')
    result = cli("send", EXAMPLE)
    assert (result.status, result.err.count("\n"), "ticket" in result.err) == (2, 1, True)


@pytest.fixture
def run_in_parts(cli, monkeypatch):
    monkeypatch.setattr("evalsinks.report.codec.MAX_BYTES", 16_000)
    write("store/a.json")
    write("store/big.json")  # The run replaces it.
    with BlockingRouter("store") as router, router.run("big", suite="s", target="t") as run:
        run.add_many([sample(f"case-{number:03}") for number in range(200)])
    assert len(os.listdir("store/runs/big/parts")) > 1
    return load_result_blocking("store", "big").report


@pytest.mark.parametrize(
    ("name", "ids"), [("store", ["a", "big"]), ("store/runs", ["big"]), ("store/runs/big", ["big"])]
)
def test_a_stored_run_in_parts_is_sent_whole(cli, run_in_parts, name, ids):
    result = cli("send", name, "--json")
    assert (result.status, [each["id"] for each in result.json["reports"]]) == (0, ids)
    copy = load_result_blocking("reports", "big")
    assert (copy.status, len(copy.report.samples), copy.report.samples) == ("completed", 200, run_in_parts.samples)
    assert (copy.report.started, copy.report.ended) == (run_in_parts.started, run_in_parts.ended)


def test_a_report_and_a_run_in_parts_can_be_sent_under_another_id(cli, run_in_parts):
    for name, samples in ((EXAMPLE, 4), ("store/runs/big", 200)):
        assert cli("send", name, "--id", "main").status == 0
        assert len(load_result_blocking("reports", "main").report.samples) == samples


def test_a_run_that_lacks_a_part_is_named_and_not_sent(cli, run_in_parts):
    next(Path("store/runs/big/parts").iterdir()).unlink()
    result = cli("send", "store")
    assert (result.status, os.listdir("reports")) == (2, ["a.json"])
    assert "store/runs/big: part" in result.err


def test_a_withheld_report_stays_withheld(cli):
    opened = {"suite": "s", "target": "t", "publish_partial": False}
    with suppress(LookupError), BlockingRouter("store") as router, router.run("r", **opened) as run:
        run.add(sample("a"))
        raise LookupError
    result = cli("send", "store/runs/r")
    assert (result.status, "withheld" in result.err, os.listdir()) == (2, True, ["store"])


def test_of_files_with_one_id_the_last_stays_whatever_their_sizes(cli):
    write("in/1.json", report_of(*(sample(f"case-{number}") for number in range(100)), id="same"))
    write("in/2.json", last := report_of(sample("only"), id="same"))
    for number in range(3, 150):
        write(f"in/{number}0.json")
    result = cli("send", "in")
    assert (result.status, "delivered 149 of 149" in result.out, "same id" in result.err) == (0, True, True)
    assert decode(Path("reports/same.json").read_bytes()) == last


def test_a_plain_send_loads_no_other_command_sink_or_heavy_library(tmp_path):
    script = "import sys; from evalsinks_service.cli.app import run; run(sys.argv[1:]); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, "send", EXAMPLE], cwd=tmp_path, text=True)
    unwanted = {"rich", "pydantic", "aiohttp", "botocore", "structlog", "s3", "otel", "reading.results", "compare"}
    assert "delivered" in printed
    assert [name for name in printed.split() if name.endswith(tuple(unwanted))] == []


@pytest.mark.parametrize("publish_partial", [True, False])
@pytest.mark.parametrize("is_in_parts", [False, True])
def test_a_copy_says_that_a_later_run_failed(cli, bucket, monkeypatch, is_in_parts, publish_partial):
    if is_in_parts:
        monkeypatch.setattr("evalsinks.report.codec.MAX_BYTES", 16_000)
    with BlockingRouter("source") as router:
        with router.run("r", suite="s", target="t") as run:
            run.add_many([sample(f"s{number}") for number in range(300)])
        with suppress(KeyError), router.run("r", suite="s", target="t", publish_partial=publish_partial) as run:
            run.add(sample("s0"))
            raise KeyError
    assert Path("source/runs/r/parts").exists() == is_in_parts
    for _ in range(2):
        result = cli("send", "source", "--to", "copy", "--to", bucket.url())
        assert (result.status, "a later run with this id did not complete (failed)" in result.err) == (0, True), (
            result.err
        )
        for store in ("source", "copy", bucket.url()):
            entry, report = load_result_blocking(store, "r")
            assert (entry.status, entry.later_status, len(report.samples)) == ("completed", "failed", 300)
    assert cli("compare", "copy/r", "copy/r", "--fail-on", "regression").status == 1
