import json
import subprocess
import sys

import pytest

from evalsinks import Router, decode
from evalsinks.integrations.importers.writing import write_imported
from evalsinks.report import codec
from evalsinks.report.runs import decode_manifest
from tests.integrations.importers.helpers import cases, read
from tests.integrations.importers.test_lm_eval import row, write_run


def send(*arguments):
    command = [sys.executable, "-m", "evalsinks_service", "send", "--json", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_folder_gives_each_run_once_and_may_hold_other_files(tmp_path, monkeypatch):
    (folder := tmp_path / "results").mkdir()
    (folder / "package.json").write_text('{"private": true}')
    assert send(folder, "--to", tmp_path / "sink").returncode == 2
    write_run(folder, 1, first=[row(0, f1=0.75)], second=[row(0, f1=0.25)])
    monkeypatch.setenv("EVALSINKS_PASS_IF", "f1>=0.5")
    done = send(folder, "--to", tmp_path / "sink")
    (sent,) = json.loads(done.stdout)["reports"]
    assert (done.returncode, "package.json: passed over" in done.stderr) == (0, True)
    report = decode((tmp_path / "sink" / f"{sent['id']}.json").read_bytes())
    assert [case["f1,none"][0] for case in cases(report).values()] == ["pass", "fail"]
    (folder / "broken.json").write_text("not JSON")
    assert send(folder, "--to", tmp_path / "sink").returncode == 2


@pytest.mark.parametrize("status", ["completed", "failed"])
async def test_an_import_past_the_size_limit_is_stored_in_parts(tmp_path, monkeypatch, status):
    (imported,) = read("id,passed\n" + "".join(f"q{number},true\n" for number in range(500)), id="large")
    monkeypatch.setattr(codec, "MAX_BYTES", 30_000)
    async with Router(tmp_path) as router:
        delivery = await write_imported(router, imported._replace(status=status))
    manifest = decode_manifest((tmp_path / "runs/large/run.json").read_bytes())
    parts = [decode((tmp_path / f"runs/large/parts/{part.digest}.json").read_bytes()) for part in manifest.parts]
    assert (delivery.receipt.ok, manifest.status) == (True, status)
    assert tuple(sample for part in parts for sample in part.samples) == imported.report.samples
