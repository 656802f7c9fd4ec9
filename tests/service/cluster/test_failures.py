import http.client
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from evalsinks import decode
from tests.benchmarks.workload import document
from tests.service.helpers import samples
from tests.support.nats import Cluster, needs_nats
from tests.support.s3 import S3Server
from tests.support.service import ServiceProcess, eventually

_MOST_FROM_A_SENDER = 400


class Load:
    """Each sender takes the replicas in turn. Now and then a report is past the message limit."""

    def __init__(self, replicas):
        self.accepted, self.statuses, self.stop = {}, set(), threading.Event()
        self._replicas = replicas

    def send(self, sender):
        for index in range(_MOST_FROM_A_SENDER):
            name = f"r{sender}-{index}"
            body = document(1200 if index % 40 == sender else 10, index, name)
            with suppress(OSError, http.client.HTTPException):
                answer = self._replicas[index % 2].post("/v1/reports", body)
                self.statuses.add(answer.status)
                if answer.status == 202:
                    self.accepted[f"{name}.json"] = body, answer.json["id"]
            if self.stop.wait(0.1):
                return

    def goes_on(self):
        target = len(self.accepted) + 12
        eventually(lambda: len(self.accepted) >= target)


@needs_nats
def test_nothing_that_got_a_202_is_lost_when_the_leader_a_worker_a_replica_and_s3_fail(tmp_path):
    with ExitStack() as stack:
        s3, cluster = stack.enter_context(S3Server()), stack.enter_context(Cluster(tmp_path))
        bucket, folder = s3.new_bucket(), tmp_path / "reports"
        sinks = ["--to", f"{s3.url(bucket)}&name=s3", "--to", f"{folder.as_uri()}?name=folder", "--queue", cluster.url]

        def launch(name, command, env):
            settings = "service.queue = { ack_wait = 2, max_bytes = 256_000_000 }"
            process = ServiceProcess(tmp_path / name, *sinks, command=command, settings=settings, env=env)
            stack.callback(process.kill)
            return process.launch()

        replicas = [launch(name, "serve", cluster.environment) for name in "ab"]
        workers = [launch(name, "worker", cluster.environment | s3.environment) for name in "cd"]
        for process in replicas + workers:
            process.ready()
        for index, replica in enumerate(replicas):
            assert replica.post("/v1/runs/live/samples", samples(f"case-{index}")).status == 202
        events = [each.post("/v1/events", {"event": "tick"}, {"Idempotency-Key": "a"}).json["id"] for each in replicas]
        assert events[0] == events[1]

        load, pool = Load(replicas), stack.enter_context(ThreadPoolExecutor(4))
        stack.callback(load.stop.set)
        senders = [pool.submit(load.send, sender) for sender in range(4)]
        load.goes_on()

        s3.stop()
        before = set(load.accepted)
        load.goes_on()
        during = set(load.accepted) - before
        eventually(lambda: all((folder / key).exists() for key in during))
        eventually(lambda: replicas[1].sinks()["s3"]["health"] == "failing")
        assert replicas[1].get("/readyz").status == 200
        s3.start()

        workers[0].kill()
        cluster.stream("evalsinks_queue")["leader"].kill()
        replicas[0].kill()
        load.goes_on()
        load.stop.set()
        for sender in senders:
            sender.result()

        survivor = replicas[1]
        assert survivor.post("/v1/runs/live/finish?wait=60", {"expected": 2}).status == 200
        for _, id in list(load.accepted.values()):
            assert survivor.get(f"/v1/deliveries/{id}?wait=60").json["ok"]
        eventually(lambda: not any(sink["pending"] + sink["dead"] for sink in survivor.sinks().values()))
        objects = s3.objects(bucket)
        for key, (body, _) in load.accepted.items():
            assert objects[key] == (folder / key).read_bytes() == body
        assert len(decode(objects["live.json"]).samples) == 2
        assert sum(key.startswith("events/") for key in objects) == 1
        assert load.statuses <= {202, 503}
        assert workers[1].metrics()["evalsinks_delivered_total", "s3"] > 0
        assert workers[1].post("/v1/reports").status == 404
        assert [process.terminate() for process in (survivor, workers[1])] == [0, 0]
        assert [line for line in survivor.log + workers[1].log if line["level"] == "error"] == []
