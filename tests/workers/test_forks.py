import pytest

from tests.faults.children import script
from tests.workers.forks import fork_trial


def test_no_child_hangs_that_is_forked_during_the_first_delivery(bucket):
    assert fork_trial(bucket.url(), 40)[2] == 0


@pytest.mark.parametrize("where", ["hold()", "await Threads().run(hold)", "await asyncio.to_thread(hold)"])
def test_a_fork_waits_until_our_threads_are_out_of_code_that_holds_a_lock(where):
    ended = script(f"""
        import asyncio, threading, time
        from evalsinks.runtime.threads import Threads
        lock, is_held = threading.Lock(), threading.Event()

        def hold():
            with lock:
                is_held.set()
                time.sleep(0.3)

        class Locking(MemorySink):
            async def write(self, payload):
                {where}

        threading.Thread(target=BlockingRouter([Locking()]).write_report, args=[example_report()]).start()
        is_held.wait()
        if not os.fork():
            os._exit(lock.locked())
        print(os.wait()[1])
    """)
    assert (ended.stdout, ended.stderr) == ("0\n", "")


def test_a_thread_that_is_stuck_on_a_dead_disk_does_not_keep_forks_waiting(tmp_path):
    source = """
        import threading, time
        from evalsinks.destinations import folder
        folder.store = lambda *arguments: (is_stuck.set(), threading.Event().wait())
        is_stuck = threading.Event()
        BlockingRouter(sys.argv[1], drain_timeout=0).write_report(example_report())
        is_stuck.wait()
        for _ in range(100):  # Only the first waits, or these would pass the time limit.
            if not os.fork():
                os._exit(0)
            os.wait()
    """
    assert script(source, tmp_path).returncode == 0
