"""Under gevent and eventlet, whose threads are greenlets of the main one."""

import signal
import subprocess
import sys
import textwrap

import pytest

from evalsinks import load_result_blocking
from tests.faults.children import ROOT

PATCHES = {  # eventlet prints a traceback of its own as it patches, whatever the program.
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import contextlib, eventlet\nwith contextlib.redirect_stderr(None): eventlet.monkey_patch()",
}


def patched(library, source, *arguments):
    command = [
        sys.executable,
        "-W",
        "ignore",
        "-c",
        f"{PATCHES[library]}\n{textwrap.dedent(source)}",
        *map(str, arguments),
    ]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, check=False)


@pytest.mark.parametrize("library", PATCHES)
def test_jobs_in_greenlets_beside_the_programs_own_loop_and_a_second_router(library, all_arrived_once, tmp_path):
    source = """
        import asyncio, sys, threading
        from evalsinks import BlockingRouter, load_result_blocking
        from evalsinks.testing import example_report
        from tests.workers.jobs import job, router

        async def own(number):
            loop = asyncio.get_running_loop()
            job(number, waits=True)
            await asyncio.sleep(0.01)
            assert asyncio.get_running_loop() is loop

        job(0)
        asyncio.run(own(1))
        with BlockingRouter(sys.argv[1], state_dir=sys.argv[1] + " state") as second:
            assert second.write_report(example_report()).wait(60).ok
        assert load_result_blocking(sys.argv[1], "example").status == "completed"
        greenlets = [threading.Thread(target=job, args=[number]) for number in range(2, 30)]
        [each.start() for each in greenlets], [each.join() for each in greenlets]
    """
    ended = patched(library, source, tmp_path / "second")
    assert (ended.returncode, ended.stderr) == (0, "")
    all_arrived_once(30)


@pytest.mark.parametrize("library", PATCHES)
def test_a_forked_child_sends_its_own_and_none_of_its_parents(library, all_arrived_once):
    source = """
        import os
        from tests.workers.jobs import job
        job(0)
        if not (child := os.fork()):
            job(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        job(2)
    """
    ended = patched(library, source)
    assert (ended.returncode, ended.stderr) == (0, "")
    all_arrived_once(3)


@pytest.mark.parametrize("library", PATCHES)
def test_sigterm(library, tmp_path):
    source = """
        import os, signal, sys, time
        from evalsinks import BlockingRouter, Sample
        with BlockingRouter(sys.argv[1]) as router, router.run("r", suite="s", target="t") as run:
            run.add(Sample(scenario_id="a"))
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
    """
    assert patched(library, source, tmp_path).returncode == -signal.SIGTERM
    assert load_result_blocking(tmp_path, "r").status == "cancelled"


def test_celerys_gevent_pool(all_arrived_once, tmp_path):
    source = """
        import os, signal, sys
        from celery import Celery
        from evalsinks.integrations.celery import instrument
        from tests.workers.jobs import job, router

        app, done = Celery(broker="filesystem://"), []
        folders = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], sys.argv[1])
        app.conf.broker_transport_options = folders | {"polling_interval": 0.02}
        app.conf.worker_enable_remote_control = False
        instrument(router, level=None)

        @app.task(name="work")
        def work(number):
            job(number)
            done.append(number)
            if len(done) == 12:
                os.kill(os.getpid(), signal.SIGTERM)

        for number in range(12):
            work.delay(number)
        app.worker_main("worker -P gevent -c 4 --without-gossip --without-mingle --without-heartbeat".split())
    """
    (tmp_path / "broker").mkdir()
    ended = patched("gevent", source, tmp_path / "broker")
    assert ended.returncode == 0, ended.stderr
    all_arrived_once(12)
