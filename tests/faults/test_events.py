"""Events, in processes that fork, die or end without closing."""

import json
import subprocess
import sys

import pytest

from evalsinks import BlockingRouter
from tests.faults.children import script
from tests.support.events import events_in, numbers, objects_in


def outbox(*arguments):
    command = [sys.executable, "-m", "evalsinks_service", "outbox", *arguments, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_killed_processes_fill_one_object_that_outbox_ls_shows_and_drain_sends(tmp_path):
    ended = script(
        """
        import signal
        router = BlockingRouter([sys.argv[1]])
        for n in range(9):
            if not os.fork():
                router.emit({"event": "e", "n": n})
                assert router.flush()
                os.kill(os.getpid(), signal.SIGKILL)
            os.wait()
        router.close(hurried=True)
        """,
        tmp_path,
    )
    assert (ended.stderr, objects_in(tmp_path)) == ("", [])
    assert [(each["url"], each["pending"]) for each in outbox("ls")["sinks"]] == [(tmp_path.as_uri(), 1)]
    assert outbox("drain")["ok"]
    assert numbers(events_in(tmp_path)) == list(range(9))
    assert len(objects_in(tmp_path)) == 1


@pytest.mark.parametrize("kind", ["BlockingRouter", "Router"])
def test_children_never_send_the_parents_events_and_nobody_need_flush_or_close(tmp_path, kind):
    ended = script(
        f"""
        import multiprocessing
        router = {kind}([sys.argv[1]])
        for n in range(0, 8, 2):
            router.emit({{"event": "parent", "n": n}})
            child = multiprocessing.get_context("fork").Process(target=router.emit, args=[{{"event": "e", "n": n + 1}}])
            child.start()
            child.join()
        router.emit({{"event": "last", "n": 8}})
        """,
        tmp_path,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    if kind == "Router":  # It was never opened, so its events are durable and no more.
        with BlockingRouter([tmp_path]):
            pass
    assert numbers(events_in(tmp_path)) == list(range(9))


def test_forking_in_a_flood_of_events_hangs_nobody(tmp_path):
    ended = script(
        """
        import threading
        router = BlockingRouter([sys.argv[1]])
        def flood():
            for n in range(10, 10_000):
                router.emit({"event": "call +1 415 555 2671", "n": n})
        (thread := threading.Thread(target=flood)).start()
        for n in range(10):
            if not os.fork():
                router.emit({"event": "call +1 415 555 2671", "n": n})
                os._exit(not router.flush(60))
            assert os.wait()[1] == 0
        thread.join()
        """,
        tmp_path,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert numbers(events_in(tmp_path)) == list(range(10_000))


def test_a_fork_while_the_sinks_are_still_loading_leaves_the_child_a_working_router(bucket, receiver):
    ended = script(
        """
        import signal, time
        router = BlockingRouter(sys.argv[1:]).__enter__()
        while not {"botocore", "google.protobuf"} & sys.modules.keys():
            time.sleep(0.001)
        if not os.fork():
            signal.alarm(60)
            os._exit(not router.write_report(example_report()).wait().ok)
        sys.exit(os.wait()[1] != 0)
        """,
        bucket.url(),
        receiver.url,
    )
    assert (ended.returncode, ended.stderr, list(bucket.objects())) == (0, "", ["example.json"])
