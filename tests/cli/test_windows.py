"""Windows, simulated: reading and comparing work, and the rest says that it is unsupported."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from evalsinks import Assessment, Sample
from tests.cli.stored import ADDRESS, crash

EXAMPLE = Path(__file__).parents[2] / "examples/support-agent.json"


def on_windows(*arguments):
    command = [sys.executable, "-P", Path(__file__).with_name("windows.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout, done.stderr


def command(*arguments):
    return on_windows("-m", "evalsinks_service", *arguments)


@pytest.fixture(autouse=True)
def _store(cli):
    shutil.copy(EXAMPLE, "given.json")
    assert cli("send", "given.json").status == 0
    crash("reports", Sample(scenario_id=f"mail {ADDRESS}", assessments=[Assessment(evaluator="judge", status="fail")]))


@pytest.mark.parametrize(
    "arguments",
    [
        "show given.json",
        "show reports/nightly --json",
        "compare given.json support-agent",
        "compare nightly nightly --json",
        "validate given.json",
        "redact given.json",
        "ls reports --json",
        "ls given.json",
        "show reports/absent",
        "--help",
    ],
)
def test_a_command_that_reads_gives_what_it_gives_elsewhere(cli, arguments):
    here = cli(*arguments.split())
    assert command(*arguments.split()) == (here.status, here.out, here.err)


@pytest.mark.parametrize("arguments", ["send given.json", "check", "outbox drain", "runs", "report", "serve", "worker"])
def test_any_other_command_is_refused(arguments):
    status, out, err = command(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith(f"evalsinks: `evalsinks {arguments.split()[0]}` is not supported on Windows")


def test_the_library_reads_and_compares_and_makes_no_router():
    program = """
import asyncio, pathlib
from evalsinks import *
given = decode(pathlib.Path("given.json").read_bytes())
print(sorted(entry.id for entry in asyncio.run(list_results("reports")).entries))
print(load_result_blocking("reports", "nightly").status)
print(Gate().judge(compare(given, asyncio.run(load_result("reports", "support-agent")))).ok)
for attempt in (Router, BlockingRouter, lambda: asyncio.run(FileSink("reports").check())):
    try:
        attempt()
    except SettingsError as error:
        print("is not supported on Windows" in str(error))
"""
    assert on_windows("-c", program) == (0, "['nightly', 'support-agent']\nfailed\nTrue\nTrue\nTrue\nTrue\n", "")


def test_the_redaction_key_is_made_once_and_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("EVALSINKS_STATE_DIR", str(tmp_path / "new/state"))
    program = f"from evalsinks import Redactor; print(Redactor().scrub({ADDRESS!r}))"
    status, out, err = on_windows("-c", program)
    assert (status, err, os.listdir("new/state")) == (0, "", ["redaction.key"])
    assert ADDRESS not in out
    assert on_windows("-c", program) == (0, out, "")


def test_reading_cannot_leave_the_folder(tmp_path):
    Path("reports/link.json").symlink_to(tmp_path / "given.json")
    Path("reports/linked").symlink_to(tmp_path)
    for name in ("C:given.json", "..\\given.json"):  # Plain names here, but ways out on Windows.
        Path("reports", name).write_text("{}")
    program = r"""
import asyncio
from evalsinks import FileSink
async def main(sink):
    for key in ("../given.json", "link.json", "linked/given.json", "C:given.json", "..\\given.json", "runs"):
        print(await sink.read(key))
    print([each async for each in sink.list("linked/")])
asyncio.run(main(FileSink("reports")))
"""
    assert on_windows("-c", program) == (0, "None\n" * 6 + "[]\n", "")
