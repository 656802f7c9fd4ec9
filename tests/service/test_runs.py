import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from evalsinks import decode
from evalsinks.report.runs import RunHead, decode_batch, decode_manifest
from evalsinks_service.intake.agreement import Agreement, RunConflictError
from evalsinks_service.queues.base import QueueError, hashed_name
from evalsinks_service.queues.local import RunFolder
from tests.service.helpers import all_bytes, fake_key, samples

BATCH = {"Content-Type": "application/vnd.evalsinks.samples+jsonl"}


def test_many_workers_add_samples_and_only_finish_writes_the_report(service):
    bodies = [samples(f"case-{worker}-a", f"case-{worker}-b") for worker in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda body: service.post("/v1/runs/shared/samples?wait=60", body), bodies * 2))
    assert {answer.status for answer in answers} == {200}
    assert len(list((service.reports / "runs/shared").iterdir())) == 8
    assert not (service.reports / "shared.json").exists()
    assert service.post("/v1/runs/shared/finish", {"expected": 17}).problem == (409, "incomplete_run")

    answer = service.post("/v1/runs/shared/finish?wait=60", {"expected": 16})
    written = (service.reports / "shared.json").read_bytes()
    assert (answer.status, answer.json["run"]["summary"]["samples"], len(decode(written).samples)) == (200, 16, 16)
    assert decode_manifest((service.reports / "runs/shared/run.json").read_bytes()).status == "completed"
    assert service.get(f"/v1/deliveries/{answer.json['id']}").json["ok"]

    assert service.post("/v1/runs/shared/finish?wait=60").json["run"] == answer.json["run"]
    assert (service.reports / "shared.json").read_bytes() == written


def test_a_repeated_request_is_the_same_delivery(service):
    first, second = (service.post("/v1/runs/repeated/samples", samples("a")).json["id"] for _ in range(2))
    assert first == second


def test_of_differing_results_the_earliest_is_kept_and_named(service):
    for status in ("fail", "pass"):
        service.post("/v1/runs/differ/samples", samples("a", status=status))
    assert service.post("/v1/runs/differ/finish?wait=60").json["conflicts"] == [{"scenario_id": "a", "trial_index": 0}]
    assert decode((service.reports / "differ.json").read_bytes()).samples[0].assessments[0].status == "fail"


def test_a_worker_with_another_target_is_refused_until_the_run_is_forgotten(service):
    service.post("/v1/runs/taken/samples", samples("a"))
    assert service.post("/v1/runs/taken/samples", samples("b", target="other")).problem == (409, "run_conflict")
    assert service.post("/v1/runs/taken/finish").json["run"]["summary"]["samples"] == 1
    assert service.call("DELETE", "/v1/runs/taken").status == 204
    assert service.post("/v1/runs/taken/finish").problem == (404, "not_found")
    assert service.post("/v1/runs/taken/samples", samples("b", target="other")).status == 202


def test_a_worker_with_another_revision_is_refused_and_the_run_can_still_be_finished(service):
    def post(scenario, **revisions):
        body = json.loads(samples(scenario))
        [sample] = body["samples"]
        sample["assessments"] = [
            sample["assessments"][0] | {"evaluator": e, "revision": r} for e, r in revisions.items()
        ]
        return service.post("/v1/runs/revised/samples", body)

    assert post("a", judge="v1").status == 202
    assert post("b", exact="v2", judge="v2").problem == (409, "run_conflict")
    assert post("b", exact="v1", judge="v1").status == 202
    assert service.post("/v1/runs/revised/finish").json["run"]["summary"]["samples"] == 2
    service.call("DELETE", "/v1/runs/revised")
    assert post("a", judge="v2").status == 202
    assert post("b", judge="v1").problem == (409, "run_conflict")


async def test_a_run_that_cannot_be_opened_spoils_no_other(tmp_path):
    (tmp_path / hashed_name("bad")).touch()
    agreement = Agreement(RunFolder(tmp_path))
    heads = [RunHead(id=id, suite="v1", target="agent", started_at="") for id in ("bad", "good")]
    bad, good = await asyncio.gather(*(agreement.require(head, {}) for head in heads), return_exceptions=True)
    assert (type(bad), good) == (QueueError, None)


async def test_replicas_agree_also_after_one_of_them_forgets_the_run(tmp_path):
    store, head = RunFolder(tmp_path), RunHead(id="run", suite="v1", target="agent", started_at="")
    one, other = Agreement(store), Agreement(store)
    racing = [replica.require(head, {"judge": revision}) for replica in (one, other) for revision in ("v1", "v2")]
    first, second, third, fourth = await asyncio.gather(*racing, return_exceptions=True)
    assert {(first, third), (second, fourth)} >= {(None, None)}
    assert sum(isinstance(each, RunConflictError) for each in (first, second, third, fourth)) == 2
    await store.forget("run")
    await other.require(head, {"judge": "v3"})
    for revision in ("v1", "v2"):
        with pytest.raises(RunConflictError):
            await one.require(head, {"judge": revision})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("../samples", samples("a")),
        ("a%00b/samples", samples("a")),
        ("TICKET-1/samples", samples("a")),
        ("bad/samples", samples()),
        ("bad/samples", samples("a", status="CANARY")),
        ("bad/samples", samples("a", suite="")),
        ("bad/finish", b'{"CANARY": 1}'),
        ("bad/status", b'{"version": "run/v1", "CANARY": 1}'),
    ],
)
def test_bad_requests_are_refused(service, path, body):
    answer = service.post(f"/v1/runs/{path}", body)
    assert answer.problem == (400, "invalid")
    assert b"CANARY" not in answer.body


def test_samples_batches_and_manifests_are_sealed_again(service):
    secret = fake_key()
    service.post("/v1/runs/resealed/samples?wait=60", samples("plain"))
    service.post("/v1/runs/resealed/finish?wait=60")
    [batch] = (path.read_bytes() for path in (service.reports / "runs/resealed").glob("*.jsonl"))
    manifest = json.loads((service.reports / "runs/resealed/run.json").read_bytes())
    assert decode_batch(batch).samples[0].scenario_id == "plain"

    url = "/v1/runs/resealed"
    assert service.post(f"{url}/samples?wait=60", samples(secret)).status == 200
    assert service.post(f"{url}/samples?wait=60", batch.replace(b"plain", secret.encode()), BATCH).status == 200
    assert service.post(f"{url}/status?wait=60", manifest | {"target": secret}).status == 200
    for field in ("report", "ended_at", "id"):
        assert service.post(f"{url}/status", manifest | {field: secret}).problem == (400, "invalid")
    assert service.post("/v1/runs/other/samples", batch, BATCH).problem == (400, "invalid")
    ahead = batch.replace(b'"offsets_us":[0]', b'"offsets_us":[%d]' % 10**18)
    assert service.post(f"{url}/samples", ahead, BATCH).problem == (409, "clock_ahead")
    assert secret.encode() not in all_bytes(service.folder)


async def test_only_idle_runs_are_forgotten(tmp_path):
    store = RunFolder(tmp_path)
    await store.keep("idle", "batch-1", b"one")
    os.utime(next(tmp_path.iterdir()), (0, 0))
    await store.keep("busy", "batch-1", b"two")
    await store.forget_idle(3600)
    assert [await store.read(run, "batch-1") for run in ("idle", "busy")] == [None, b"two"]
