import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from evalsinks import BlockingRouter, decode
from evalsinks.api.relay import Relay
from evalsinks.delivery import maintenance
from evalsinks.testing import example_report
from evalsinks_service.queues.base import QueueError
from evalsinks_service.queues.local import LocalQueue
from tests.service.helpers import report, samples
from tests.support.service import ServiceProcess, eventually


def test_what_got_a_202_survives_a_kill_and_a_stop(tmp_path):
    with ServiceProcess(tmp_path, settings="service.shutdown_timeout = 1") as service:
        service.reports.write_text("a file where the folder should be")
        bodies, name = {id: report(id) for id in ("killed", "stopped")}, str(service.reports)
        first = service.post("/v1/reports", bodies["killed"]).json["id"]
        assert service.post("/v1/runs/live/samples", samples("a")).status == 202
        eventually(lambda: service.sinks()[name]["health"] == "failing")
        assert service.get("/readyz").status == 200
        assert service.metrics()["evalsinks_backlog_bytes", name] > len(bodies["killed"])
        service.kill()

        service.start()
        assert service.get(f"/v1/deliveries/{first}").json["outcomes"][name]["state"] == "pending"
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(service.post, "/v1/reports?wait=60", bodies["stopped"])
            eventually(lambda: service.sinks()[name]["pending"] == 3)
            with closing(service.connection()) as unfinished:
                headers = {"Authorization": f"Bearer {service.token}", "Content-Length": "9", "Expect": "100-continue"}
                unfinished.request("POST", "/v1/reports", headers=headers)
                assert b"Continue" in unfinished.sock.recv(100)
                assert service.terminate() == 0
                assert json.load(unfinished.getresponse())["code"] == "stopping"
            assert waiting.result().status == 202
        assert {name: 3} in [line.get("pending") for line in service.log]
        service.kill()

        service.reports.unlink()
        service.start()
        assert service.post("/v1/runs/live/finish?wait=60").status == 200
        for id in (first, waiting.result().json["id"]):
            assert service.get(f"/v1/deliveries/{id}?wait=60").json["ok"]
        assert {id: (service.reports / f"{id}.json").read_bytes() for id in bodies} == bodies
        assert len(decode((service.reports / "live.json").read_bytes()).samples) == 1


def test_a_backlog_stays_in_view_after_the_sinks_change(tmp_path):
    with ServiceProcess(tmp_path) as service:
        service.reports.write_text("a file where the folder should be")
        assert service.post("/v1/reports", report()).status == 202
    with BlockingRouter(service.reports / "of-another-program", state_dir=service.state, drain_timeout=0) as router:
        router.write_report(example_report())
    with ServiceProcess(tmp_path, "--to", tmp_path / "corrected") as changed:
        name = f"(unlisted sink {service.reports})"
        sinks = changed.sinks()
        assert (len(sinks), sinks[name]["health"], sinks[name]["pending"]) == (2, "failing", 1)
        assert changed.metrics()["evalsinks_pending", name] == 1
        assert [line["payloads"] for line in changed.log if "payloads" in line] == [{name: 1}]


def damage(state):
    for path in state.glob("outbox/*/*.db*"):
        path.write_bytes(b"x" * 8192)


def drop(state):
    assert maintenance.drop(state, (), pending_too=True).total == 1


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A service that died with one payload pending, and that payload's id."""
    with ServiceProcess(tmp_path_factory.mktemp("killed")) as service:
        service.reports.write_text("a file where the folder should be")
        return service, service.post("/v1/reports", report()).json["id"]


async def receipt_after_a_restart(service, state, id):
    async with Relay([str(service.reports)], state_dir=state, drain_timeout=0) as relay:
        queue = LocalQueue(relay, await relay.outbox_id())
        async with asyncio.timeout(60):
            while True:
                with suppress(QueueError):  # A damaged file cannot be read until it has been salvaged.
                    return await queue.receipt(id, 0)
                await asyncio.sleep(0.02)


@pytest.mark.parametrize("lose", [None, shutil.rmtree, drop, damage])
def test_what_left_the_outbox_undelivered_is_not_said_to_be_delivered(tmp_path, killed, lose):
    service, id = killed
    state = shutil.copytree(service.state, tmp_path / "state")
    if lose:
        lose(state)
    receipt = asyncio.run(receipt_after_a_restart(service, state, id))
    assert receipt is None if lose else receipt.outcomes[str(service.reports)].state == "pending"


def test_a_state_folder_that_cannot_be_used_stops_the_start(tmp_path):
    service = ServiceProcess(tmp_path)
    service.state.write_text("a file where the folder should be")
    try:
        assert service.launch().child.process.wait(60) == 2
        assert "the state folder cannot be used" in service.child.output
    finally:
        service.kill()


def test_a_full_outbox_refuses_and_is_unready_until_it_drains(tmp_path):
    with ServiceProcess(tmp_path, settings="delivery.max_outbox_bytes = 20_000") as service:
        service.reports.write_text("a file where the folder should be")
        answers = [service.post("/v1/reports", report(f"r{index:02}")) for index in range(30)]
        accepted = sum(answer.status == 202 for answer in answers)
        assert (answers[-1].problem, answers[-1].headers["retry-after"]) == ((503, "queue_unavailable"), "2")
        assert service.post("/v1/reports", b"not even decoded").status == 503
        assert service.get("/readyz").problem == (503, "queue_unavailable")
        assert (service.get("/healthz").status, service.metrics()["evalsinks_ready",]) == (200, 0)

        service.reports.unlink()
        eventually(lambda: service.get("/readyz").status == 200)
        eventually(lambda: not service.sinks()[str(service.reports)]["pending"])
        assert len(list(service.reports.iterdir())) == accepted
        eventually(lambda: service.post("/v1/reports", report()).status == 202)
