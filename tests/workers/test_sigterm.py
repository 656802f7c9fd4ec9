"""SIGTERM is taken as Ctrl-C is, and still ends the process."""

import signal

import pytest

from evalsinks import decode, load_result_blocking
from evalsinks.delivery.maintenance import survey
from tests.faults.children import script
from tests.support.events import events_in, numbers

BLOCKING = """
    router = BlockingRouter(sys.argv[1:])
    def work():
        with router.run("r", suite="s", target="t") as run:
            run.add_many(sample(f"case-{n}") for n in range(50))
            router.emit({"event": "e", "n": 0})
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
"""
PROGRAMS = {
    "blocking": BLOCKING + "    work()",
    "in a thread": BLOCKING + "    (thread := threading.Thread(target=work)).start(); thread.join()",
    "made in a thread": BLOCKING.replace("router = BlockingRouter(sys.argv[1:])", "").replace(
        "with router.run", "with BlockingRouter(sys.argv[1:]) as router, router.run"
    )
    + "    (thread := threading.Thread(target=work)).start(); thread.join()",
    "in a long native call": BLOCKING.replace(
        "os.kill(os.getpid(), signal.SIGTERM)",
        "threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start(); pbkdf2_hmac('sha512', b'', b'', 2**30)",
    )
    + "    work()",
    "still adding": BLOCKING.replace("time.sleep(60)", "while True: run.add(sample('case-0'))") + "    work()",
    "async": """
    async def main():
        async with Router(sys.argv[1:]) as router, router.run("r", suite="s", target="t") as run:
            await run.add_many(sample(f"case-{n}") for n in range(50))
            router.emit({"event": "e", "n": 0})
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.sleep(60)
    asyncio.run(main())""",
    "a runner's hook": """
    from evalsinks.integrations.live import Recorder
    recorder = Recorder(sys.argv[1:])
    recorder.start("r", suite="s", target="t")
    recorder.add("r", lambda: [sample(f"case-{n}") for n in range(50)])
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)""",
}
# However busy the machine that runs the tests, the deadlines are not what is being tried.
PRELUDE = """
    import asyncio, signal, threading, time
    from hashlib import pbkdf2_hmac
    import evalsinks.api.pipeline, evalsinks.integrations.live, evalsinks.runtime.exits
    evalsinks.api.pipeline._HURRIED_SECONDS = evalsinks.integrations.live._HURRIED_SECONDS = 20
    evalsinks.runtime.exits._TERMINATION_SECONDS = 50
"""


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_run_is_cancelled_and_delivered_and_the_signal_ends_the_process(tmp_path, program):
    ended = script(PRELUDE + PROGRAMS[program] + "\n    print('went on')", tmp_path)
    assert (ended.returncode, ended.stdout, ended.stderr) == (-signal.SIGTERM, "", "")
    result = load_result_blocking(tmp_path, "r")
    assert (result.status, len(decode((tmp_path / "r.json").read_bytes()).samples)) == ("cancelled", 50)
    assert numbers(events_in(tmp_path)) == ([] if "hook" in program else [0])


def test_a_hung_sink_does_not_keep_the_process_alive(tmp_path, monkeypatch):
    monkeypatch.setenv("EVALSINKS_STATE_DIR", str(tmp_path))
    ended = script("""
        import signal, time
        from tests.support.sinks import hung
        BlockingRouter([hung()], drain_timeout=600).write_report(example_report())
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)
    """)
    assert (ended.returncode, survey(tmp_path).sinks[0].pending) == (-signal.SIGTERM, 1)


@pytest.mark.parametrize("handler", ["lambda *_: print('own')", "signal.SIG_IGN"])
def test_an_applications_own_handler_is_left_alone(tmp_path, handler):
    source = f"""
        import signal
        signal.signal(signal.SIGTERM, own := {handler})
        with BlockingRouter(sys.argv[1]) as router, router.run("r", suite="s", target="t") as run:
            signal.raise_signal(signal.SIGTERM)
            run.add(sample())
        assert signal.getsignal(signal.SIGTERM) is own
    """
    assert (script(source, tmp_path).returncode, load_result_blocking(tmp_path, "r").status) == (0, "completed")


def test_a_handler_that_is_set_later_finds_the_default_and_outlasts_the_router(tmp_path):
    source = """
        import signal
        with BlockingRouter(sys.argv[1]) as router:
            router.emit({"event": "e"})
            assert signal.signal(signal.SIGTERM, lambda *_: print("own")) == signal.SIG_DFL
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    """
    ended = script(source, tmp_path)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "own\nown\n", "")


def test_the_default_is_restored_once_the_last_router_has_closed(tmp_path):
    source = """
        import signal
        with BlockingRouter(sys.argv[1]) as router:
            router.emit({"event": "e"})
        signal.raise_signal(signal.SIGTERM)
        print("went on", flush=True)
    """
    ended = script(source, tmp_path)
    assert (ended.returncode, ended.stdout) == (-signal.SIGTERM, "")


def test_a_childs_sigterm_is_not_taken_for_its_parents(tmp_path):
    source = """
        import signal, time
        with BlockingRouter(sys.argv[1]) as router, router.run("r", suite="s", target="t") as run:
            for _ in range(30):
                if not (child := os.fork()):
                    time.sleep(60)
                os.kill(child, signal.SIGTERM)
                assert os.waitpid(child, 0)[1] == signal.SIGTERM
    """
    assert (script(source, tmp_path).returncode, load_result_blocking(tmp_path, "r").status) == (0, "completed")
