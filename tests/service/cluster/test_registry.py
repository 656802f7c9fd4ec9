import subprocess
from contextlib import ExitStack

from tests.service.helpers import report
from tests.support.nats import needs_nats
from tests.support.servers import HOST
from tests.support.service import ServiceProcess, eventually

SETTINGS = """
    dashboard = "overview"
    service.registry.scan_seconds = 0.2
    service.queue = { name = "registry", max_bytes = 32_000_000 }"""


@needs_nats
def test_one_instance_makes_the_dashboards_of_runs_that_any_replica_took(tmp_path, cluster):
    folder = tmp_path / "reports"
    with ExitStack() as stack:

        def launch(name, *flags, command="serve"):
            arguments = ["--to", folder, "--queue", cluster.url, *flags]
            options = {"command": command, "settings": SETTINGS, "env": cluster.environment}
            process = ServiceProcess(tmp_path / name, *arguments, **options)
            stack.callback(process.kill)
            return process.launch()

        started = [launch("a", "--registry"), launch("b", "--no-registry"), launch("c", command="worker")]
        registry, replica, _ = (process.ready() for process in started)
        for id, process in (("own", registry), ("other", replica)):
            assert process.post("/v1/reports?wait=60", report(id)).status == 200
            page = folder / "dashboards" / f"{id}.html"
            eventually(page.exists)
            assert b"<html" in page.read_bytes()
        assert [each.get("/v1/registry/reports").status for each in (registry, replica)] == [200, 404]
        assert [line for process in started for line in process.log if line["level"] == "error"] == []


def test_a_cluster_that_would_make_no_dashboards_does_not_start(tmp_path):
    env = {"EVALSINKS_REDACTION_KEY": "k" * 32}
    service = ServiceProcess(tmp_path, "--queue", f"nats://{HOST}:1", settings=SETTINGS, env=env)
    result = subprocess.run(service.command, env=service.env, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "--registry" in result.stderr
