import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from evalsinks import load_result_blocking

SCRIPT = Path(__file__).parents[2] / "examples/ci.sh"
ADDRESS = "ann@corp-mail.com"
EVALS = f"""
import os, posix, shutil, sys
from evalsinks import BlockingRouter, Report, Sample
samples = [Sample(scenario_id="{ADDRESS}"), Sample(scenario_id="b")]
with BlockingRouter(drain_timeout=0) as router, router.run(id="live", suite="s", target="t") as run:
    router.write_report(Report.build(id="whole", suite="s", target="t", samples=samples))
    run.add(samples[0])
    shutil.copy(os.environ["EVALSINKS_STATE_DIR"] + "/redaction.key", "key")
    posix._exit(int(sys.argv[1]))
"""


@pytest.fixture
def job(tmp_path):
    def run(*arguments, seconds=60, **variables):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, "TMPDIR": str(tmp_path), "DRAIN_SECONDS": str(seconds), **variables}
        return subprocess.run([SCRIPT, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True, check=False)

    return run


def test_an_outage_fails_the_job_and_a_later_one_sends_what_was_saved(job, tmp_path, bucket):
    url = bucket.url("evals")
    bucket.server.stop()
    try:
        first = job("run", sys.executable, "-c", EVALS, "0", seconds=1, EVALSINKS_TO=url)
    finally:
        bucket.server.start()
    assert (first.returncode, "resend undelivered.tar.gz" in first.stderr) == (3, True), first.stderr

    with tarfile.open(tmp_path / "undelivered.tar.gz") as archive:
        saved = b"".join(archive.extractfile(member).read() for member in archive if member.isfile())
    assert b"whole.json" in saved
    for secret in ((tmp_path / "key").read_text().strip(), ADDRESS, os.environ["AWS_SECRET_ACCESS_KEY"]):
        assert secret.encode() not in saved

    second = job("resend", "undelivered.tar.gz")
    assert second.returncode == 0, second.stderr
    results = [load_result_blocking(url, id) for id in ("whole", "live")]
    assert [(each.status, len(each.report.samples)) for each in results] == [("completed", 2), ("interrupted", 1)]


def test_a_failed_eval_keeps_its_status_and_its_results_are_still_delivered(job, tmp_path):
    done = job("run", sys.executable, "-c", EVALS, "7", EVALSINKS_TO=str(tmp_path / "store"))
    assert (done.returncode, (tmp_path / "undelivered.tar.gz").exists()) == (7, False)
    assert load_result_blocking(tmp_path / "store", "live").status == "interrupted"


def test_it_needs_a_sink_and_an_archive_that_exists(job):
    assert "outlives this container" in job("run", "true").stderr
    assert job("resend", "absent.tar.gz").returncode != 0
