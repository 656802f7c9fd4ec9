"""Unpacking the fixtures, and the settings that they were made with."""

import fcntl
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

from evalsinks import Assessment, Measurement, OTelSink, Report, Sample, load_result_blocking
from tests.released.named_sink import scheme_environment
from tests.support.nats import single_server
from tests.support.otlp import Receiver
from tests.support.servers import HOST
from tests.support.service import ServiceProcess

HERE = Path(__file__).parent
FIXTURES = HERE / "fixtures"
RUN = {"suite": "v3", "target": "agent-7"}
STARTED, ENDED = "2026-12-01T10:00:00Z", "2026-12-01T10:00:42Z"
OTLP_PORT = 24318  # A backlog belongs to its URL, so this cannot vary. It is below the ephemeral range.


def unpack(name, folder):
    """Returns the values that the release chose while making the fixture, such as delivery ids.

    Files get their modification times back to the nanosecond, since those are stamps. Folders do not, so the service
    takes its live runs for recently used.
    """
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        for member in archive:
            path = folder / member.name
            if member.isdir():
                path.mkdir(mode=member.mode, exist_ok=True)
                continue
            path.write_bytes(archive.extractfile(member).read())
            path.chmod(member.mode)
            nanos = int(Decimal(member.pax_headers["mtime"]).scaleb(9))
            os.utime(path, ns=(nanos, nanos))
    return json.loads((folder / "recorded.json").read_text())


def sample(scenario, status="pass", score=0.5):
    measurements = [Measurement(name="score", value=score, unit="ratio")]
    return Sample(
        scenario_id=scenario, assessments=[Assessment(evaluator="judge", status=status, measurements=measurements)]
    )


def report(id, *samples, suite="v3"):
    return Report.build(id=id, suite=suite, target="agent-7", samples=samples, started_at=STARTED, ended_at=ENDED)


def samples_request(revision="v1", **statuses):
    """The body of `POST /v1/runs/{id}/samples`."""
    samples = [
        {"scenario_id": scenario, "assessments": [{"evaluator": "judge", "revision": revision, "status": status}]}
        for scenario, status in statuses.items()
    ]
    return RUN | {"samples": samples}


def verdicts(report):
    return {each.scenario_id: each.target_error or each.assessments[0].status for each in report.samples}


def stored(folder, id):
    """A stored result's status, and its verdict for each scenario."""
    result = load_result_blocking(folder, id)
    return result.status, verdicts(result.report)


def states(receipt):
    """Each sink's state in an answer of the service."""
    assert receipt.status in (200, 202), receipt.body
    return {sink: outcome["state"] for sink, outcome in receipt.json["outcomes"].items()}


def cli(folder, *arguments, status=0, env=None):
    """Runs the command with `folder/state` as its state folder."""
    variables = {**os.environ, **scheme_environment(folder), "EVALSINKS_STATE_DIR": str(folder / "state")}
    command = [sys.executable, "-m", "evalsinks_service", *arguments]
    ended = subprocess.run(
        command, cwd=folder, env=variables | (env or {}), capture_output=True, text=True, check=False
    )
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended


def otlp_sink(project="evals", key="first-made-up-key"):
    return OTelSink(f"otlp+http://{HOST}:{OTLP_PORT}", headers={"x-project": project, "x-api-key": key})


@contextmanager
def otlp_receiver():
    """A receiver on the fixed port. Tests in other processes wait their turn."""
    with open(Path(tempfile.gettempdir()) / f"evalsinks-port-{OTLP_PORT}-{os.getuid()}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with Receiver(port=OTLP_PORT) as receiver:
            yield receiver


def service(folder, *, command="serve", queue=None):
    """A service or a worker whose sinks are `named://archive` and `named://mirror`, under the folder."""
    env, settings = scheme_environment(folder), ""
    if queue:
        env["EVALSINKS_REDACTION_KEY"] = "a made-up key for the released cluster"
        settings = f'[service.queue]\nurl = "{queue}"\nreplicas = 1\nmax_bytes = {8 << 20}\n'
    sinks = ["--to", "named://archive", "--to", "named://mirror"]
    return ServiceProcess(folder / command if queue else folder, *sinks, command=command, settings=settings, env=env)


@contextmanager
def nats_server(folder):
    """Yields its URL. The message limit is low, so that a small report goes in chunks."""
    server, port = single_server(folder, "max_payload: 16384")
    try:
        yield f"nats://{HOST}:{port}"
    finally:
        server.stop()


async def jetstream(client, call, /, **body):
    return json.loads((await client.request(f"$JS.API.{call}", json.dumps(body).encode(), timeout=30)).data)
