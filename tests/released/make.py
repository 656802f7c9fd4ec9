"""How the fixtures were made. It must be run in a checkout of commit 52f437c, the release, and refuses any other code.

Copy this folder into that checkout, install it, put nats-server on PATH, and run:

    python -m tests.released.make [FIXTURE...]

Unlike the tests, it may use the release's internals. Every key and token in the fixtures is made up for them.
"""

import asyncio
import io
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

import nats

import evalsinks
from evalsinks import BlockingRouter, FileSink, Sample, encode
from tests.released import helpers
from tests.released.helpers import FIXTURES, HERE, RUN, STARTED, cli, jetstream, report, sample, samples_request
from tests.released.named_sink import NamedSink, library_sinks
from tests.support.otlp import Answer
from tests.support.service import eventually

RELEASE = "52f437c"
ROOT = HERE.parents[1]
DOWN = {"": "unavailable"}

# It has no chart, so that a page does not carry the charting library.
DEFINITION = """\
from evalsinks.analytics import Column, Metric, ReportDefinition, estimates

report = ReportDefinition(name="Brevity", object_type="Pipeline", data_schema=[Column("output", kind="text")])


@report.computation
def compute(data, job):
    rows = data.df()
    rows["brief"] = rows["output"].str.split().str.len() <= 2
    return {"overall": estimates(rows, "brief")}


@report.output("Brief")
def tile(raw_output, job):
    return Metric.of(raw_output["overall"])
"""
ANSWERS = "output\nYes\nNo thanks\nTomorrow\nIt will take three days\n"


def event(message, seconds):
    return {"event": message, "time": datetime(2026, 12, 1, 10, tzinfo=UTC), "job": "refund-17", "seconds": seconds}


def in_killed_process(work, folder):
    child = multiprocessing.get_context("spawn").Process(target=_work_and_die, args=(work, folder))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL


def _work_and_die(work, folder):
    work(folder, stack := ExitStack())
    os.kill(os.getpid(), signal.SIGKILL)
    stack.close()


def make_outbox(folder):
    """`archive` is down throughout. `local` takes some payloads, refuses two, and then goes down too."""
    from evalsinks.analytics import find_dashboard, load_data, make_dashboard

    archive, local = sinks = library_sinks(folder)
    archive.set_faults(DOWN)
    (folder / "brevity.py").write_text(DEFINITION)
    (folder / "answers.csv").write_text(ANSWERS)
    definition = find_dashboard(str(folder / "brevity.py"))
    dashboard = make_dashboard(definition, load_data(folder / "answers.csv", needs=definition.needs))
    with BlockingRouter(sinks, state_dir=folder / "state", drain_timeout=0) as router:
        local.set_faults({"refused": "rejected", "twice": "rejected"})
        router.write_report(report("plain", sample("a"), sample("b", "fail")))
        router.write_report(report("refused", sample("a")))
        router.write_report(report("twice", sample("a", "fail")))
        eventually(lambda: not router.stats()["local"].pending)
        local.set_faults({})
        router.write_report(report("twice", sample("a")))
        eventually(lambda: not router.stats()["local"].pending)
        local.set_faults(DOWN)
        router.write_report(report("cut", sample("a")), status="cancelled")
        with router.run("done", started_at=STARTED, **RUN) as run:
            run.add_many([sample("a"), sample("b", "fail")])
        router.write_dashboard(dashboard, "brevity")
        router.emit(event("job finished", 1.5))
    in_killed_process(_write_and_emit, folder)
    return ["state", "local"], {}


def _write_and_emit(folder, stack):
    router = stack.enter_context(BlockingRouter(library_sinks(folder), state_dir=folder / "state"))
    router.write_report(report("unclosed", sample("a")))
    for seconds in (2.5, 3.5):
        router.emit(event("job spooled", seconds))
        assert router.flush()


def make_runs(folder):
    """Both sinks are up. One run completes, one fails, and then a process is killed with three open."""
    with BlockingRouter(library_sinks(folder), state_dir=folder / "state") as router:
        with router.run("again", started_at=STARTED, **RUN) as run:
            run.add_many([sample("a"), sample("b")])
        with suppress(ZeroDivisionError), router.run("failed", started_at=STARTED, **RUN) as run:
            run.add_many([sample("a"), sample("ann@corp-mail.com", "fail")])
            raise ZeroDivisionError
    in_killed_process(_open_three_runs, folder)
    return ["state", "archive", "local"], {"made_at": time.time_ns()}


def _open_three_runs(folder, stack):
    sinks = library_sinks(folder)
    router = stack.enter_context(BlockingRouter(sinks, state_dir=folder / "state"))
    killed = stack.enter_context(router.run("killed", started_at=STARTED, **RUN))
    again = stack.enter_context(router.run("again", **RUN))
    joined = stack.enter_context(router.join("joined", **RUN))
    killed.add_many([sample("a", "fail"), sample("b", "fail")])
    eventually(lambda: all(list(sink.folder.glob("runs/killed/*.jsonl")) for sink in sinks))
    time.sleep(0.3)
    # These are in the journals alone.
    killed.replace(sample("a"))
    killed.add(Sample(scenario_id="c", trial_index=2, error=TimeoutError()))
    again.add(sample("a", "fail"))
    joined.add_many([sample("a"), sample("b", "fail")])


def make_otlp(folder):
    """Three reports, each of its own suite: delivered; sent with no answer to its totals; and never accepted."""
    state = folder / "state"
    with helpers.otlp_receiver() as receiver:
        with BlockingRouter([helpers.otlp_sink()], state_dir=state) as router:
            assert router.write_report(report("answered", sample("a"), suite="answered")).wait(30).ok
        receiver.always(Answer(disconnect=True), "metrics")
        with BlockingRouter([helpers.otlp_sink()], state_dir=state, drain_timeout=0) as router:
            router.write_report(report("unanswered", sample("a"), sample("b"), suite="unanswered"))
            receiver.wait_for(lambda: len(receiver.of("metrics")) > 1)
        instance = receiver.of("metrics")[-1].resource["service.instance.id"]
        receiver.always(Answer(503))
        with BlockingRouter([helpers.otlp_sink()], state_dir=state, drain_timeout=0) as router:
            router.write_report(report("waiting", *map(sample, "abc"), suite="waiting"))
        headers = {"OTEL_EXPORTER_OTLP_HEADERS": "x-project=evals,x-api-key=second-made-up-key"}
        advice = cli(folder, "outbox", "drain", "--wait", "1", status=3, env=headers).stderr
    return ["state"], {"instance": instance, "replaced_keys": re.search(r"REPLACED_KEYS=(\w+:\w+)", advice)[1]}


def post_report(service, id, *samples, wait=0, headers=None):
    answer = service.post(f"/v1/reports?wait={wait}", encode(report(id, *samples)), headers)
    assert answer.status in (200, 202), answer.body
    return answer.json["id"]


def make_service(folder):
    """A service on one machine, killed with a backlog, a dead letter and a live run; and its registry."""
    (folder / "brevity.py").write_text(DEFINITION)
    (folder / "answers.csv").write_text(ANSWERS)
    (folder / "keep.toml").write_text("[service.registry]\nkeep_job_days = 36500\n")
    for line in (
        "workflow standard --reviewers Risk=bo",
        "register brevity.py --workflow standard --group Support --example-data answers.csv --expect Brief=0.75",
        "simulate brevity",
        "request brevity",
        "review 1 accept --as bo",
        "combine weekly brevity --title Weekly",
        "start weekly --data answers.csv --out weekly.html",
        "clone brevity",
    ):
        cli(folder, "report", *line.split(), env={"EVALSINKS_USER": "ana", "EVALSINKS_CONFIG": "keep.toml"})

    archive, mirror = NamedSink(folder, "archive"), NamedSink(folder, "mirror")
    archive.set_faults({"refused": "rejected"})
    with helpers.service(folder) as service:
        ids = {id: post_report(service, id, sample("a"), wait=30) for id in ("settled", "refused")}
        mirror.set_faults(DOWN)
        ids["waiting"] = post_report(service, "waiting", sample("a", "fail"))
        for run in ("open", "finished"):
            assert service.post(f"/v1/runs/{run}/samples", samples_request(a="pass", b="fail")).status == 202
        ids["finished"] = service.post("/v1/runs/finished/finish", {"expected": 2}).json["id"]
        eventually(lambda: not service.sinks()["archive"]["pending"])
        time.sleep(1)
    return ["state", "archive", "mirror"], ids


def make_store(folder):
    store = folder / "store"

    def router(sink=store):
        return BlockingRouter([sink], state_dir=folder / "state")

    with router() as owner:
        timed_out = Sample(scenario_id="c", error=TimeoutError())
        owner.write_report(report("plain", sample("a", score=0.75), sample("b", "fail", 0.25), timed_out))
        owner.write_report(report("twice", sample("a", "fail"))).wait()
        owner.write_report(report("twice", sample("a"))).wait()
        owner.write_report(report("cancelled", sample("a")), status="cancelled")
        with owner.run("completed", started_at=STARTED, **RUN) as run:
            run.add_many([sample("a"), sample("b", "fail")])
        for id, publish_partial in (("failed", True), ("withheld", False)):
            with suppress(ZeroDivisionError), owner.run(id, publish_partial=publish_partial, **RUN) as run:
                run.add(sample("a", "fail"))
                raise ZeroDivisionError
        for id in ("joined", "unfinished"):
            for each in (sample("a"), sample("b", "fail")):
                with router() as worker, worker.join(id, **RUN) as run:
                    run.add(each)
        owner.finish_run("joined", expected=2)
        with owner.run("owned", **RUN) as run:
            run.add(sample("a"))
            with router() as worker, worker.join("owned", **RUN) as joined:
                joined.add(sample("b", "fail"))
        owner.emit(event("job finished", 1.5))
    with patch("evalsinks.report.codec.MAX_BYTES", 12_000), router() as owner, owner.run("parts", **RUN) as run:
        run.add_many(sample(f"case-{number:02}", "pass" if number % 3 else "fail") for number in range(30))
    assert len(list(store.glob("runs/parts/parts/*.json"))) > 1
    with router(FileSink(store, compression="gzip")) as owner:
        owner.emit(event("job compressed", 2.5))
    in_killed_process(_leave_running, folder)
    return ["store"], {}


def _leave_running(folder, stack):
    router = stack.enter_context(BlockingRouter([folder / "store"], state_dir=folder / "state"))
    run = stack.enter_context(router.run("running", **RUN))
    run.add_many([sample("a", "fail"), sample("b", "fail")])
    eventually(lambda: len(list(folder.glob("store/runs/running/*.jsonl"))) == 1)
    run.replace(sample("a"))
    eventually(lambda: len(list(folder.glob("store/runs/running/*.jsonl"))) == 2)


def make_jetstream(folder):
    """A worker settles some reports and stops. What the replica takes after that stays in the queue."""
    NamedSink(folder, "archive").set_faults({"refused": "rejected"})

    def post_together(prefix, wait):
        names = [f"{prefix}-{number}" for number in range(8)]
        with ThreadPoolExecutor(8) as pool:
            return zip(names, pool.map(lambda id: post_report(replica, id, sample(id), wait=wait), names), strict=True)

    with helpers.nats_server(folder) as url, helpers.service(folder, queue=url) as replica:
        with helpers.service(folder, command="worker", queue=url) as worker:
            ids = {id: post_report(replica, id, sample("a"), wait=30) for id in ("settled", "refused")}
            ids.update(post_together("settled", 30))
            assert worker.terminate() == 0
        for name, status, stamp in (("newer", "pass", 1796119260 * 10**9), ("older", "fail", 1796119200 * 10**9)):
            ids[name] = post_report(replica, "twice", sample("a", status), headers={"Evalsinks-Stamp": str(stamp)})
        ids.update(post_together("shared", 0))
        scores = random.Random(0)
        ids["chunked"] = post_report(
            replica, "chunked", *(sample(f"case-{number}", score=scores.random()) for number in range(1500))
        )
        for run in ("open", "finished"):
            assert replica.post(f"/v1/runs/{run}/samples", samples_request(a="pass", b="fail")).status == 202
        ids["finished"] = replica.post("/v1/runs/finished/finish", {"expected": 2}).json["id"]
        streams = asyncio.run(_capture(url))
    subjects = "\n".join(message["subject"] for stream in streams for message in stream["messages"])
    for wanted in (r"queue\.\w+\.[2-8]$", r"chunks\..*\.1$", r"\.dead\.", r"outcomes\.\d{1,3}\.", r"item\.batch"):
        assert re.search(wanted, subjects, re.MULTILINE), wanted
    (folder / "streams.json").write_text(json.dumps(streams, indent=1))
    return ["streams.json"], ids


async def _capture(url):
    """Each stream's configuration, consumers and messages. Headers and data are in base64, as the server gives them."""
    streams = []
    async with await nats.connect(url) as client:
        for info in (await jetstream(client, "STREAM.LIST"))["streams"]:
            name, last = info["config"]["name"], info["state"]["last_seq"]
            found = [await jetstream(client, f"STREAM.MSG.GET.{name}", seq=seq) for seq in range(1, last + 1)]
            consumers = (await jetstream(client, f"CONSUMER.LIST.{name}"))["consumers"]
            streams.append(
                {
                    "config": info["config"],
                    "consumers": [consumer["config"] for consumer in consumers],
                    "last_seq": last,
                    "messages": [each["message"] for each in found if "message" in each],
                }
            )
    return streams


def copy_programs():
    """With the suffix `.txt`, so that no formatter or renaming tool brings them up to date."""
    for name in ("manual", "examples"):
        shutil.rmtree(HERE / name, ignore_errors=True)
        (HERE / name).mkdir()
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1):
            (HERE / f"manual/{page.stem}.{number}.py.txt").write_text(source)
    for path in ROOT.glob("examples/*.*"):
        if path.name != "answers.csv":  # No program reads it.
            shutil.copyfile(path, HERE / f"examples/{path.name}.txt")


def pack(name, folder, kept):
    private = [str(each).encode() for each in (folder, ROOT, sys.prefix, Path.home(), socket.gethostname())]
    paths = sorted(path for top in kept for path in (folder / top, *(folder / top).rglob("*")))
    with tarfile.open(FIXTURES / f"{name}.tar.xz", "w:xz", format=tarfile.PAX_FORMAT) as archive:
        for path in paths:
            member, status = tarfile.TarInfo(str(path.relative_to(folder))), path.stat()
            content = b"" if path.is_dir() else path.read_bytes()
            assert not any(each in content for each in private if len(each) > 4), f"{path} tells of this machine"
            member.type = tarfile.DIRTYPE if path.is_dir() else tarfile.REGTYPE
            member.mode, member.size = status.st_mode & 0o777, len(content)
            member.pax_headers = {"mtime": "{}.{:09}".format(*divmod(status.st_mtime_ns, 10**9))}
            archive.addfile(member, io.BytesIO(content))


def main(names):
    assert Path(evalsinks.__file__).is_relative_to(ROOT), "another copy of evalsinks is installed"
    subprocess.run(["git", "diff", "--quiet", RELEASE, "--", ".", ":!tests/released"], cwd=ROOT, check=True)
    for variable in [name for name in os.environ if name.startswith(("AWS_", "OTEL_", "EVALSINKS_"))]:
        del os.environ[variable]
    FIXTURES.mkdir(exist_ok=True)
    copy_programs()
    for make in (make_outbox, make_runs, make_otlp, make_service, make_store, make_jetstream):
        if (name := make.__name__.removeprefix("make_")) in names or not names:
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["EVALSINKS_STATE_DIR"] = f"{scratch}/state"
                kept, recorded = make(folder := Path(scratch))
                (folder / "recorded.json").write_text(json.dumps(recorded, indent=1))
                pack(name, folder, [*kept, "recorded.json"])


if __name__ == "__main__":
    main(sys.argv[1:])
