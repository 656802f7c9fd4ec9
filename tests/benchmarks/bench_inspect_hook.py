"""What the hook adds to a 1,000-sample Inspect run on its mock model, streaming to a folder.

Two runs of Inspect differ by more than the hook costs, so the figure with a target comes from within one run: the CPU
time of evalsinks' threads and of the hook's calls, its imports included, against the rest of `eval`. The wall-clock
figures compare whole runs, and show the noise. Commits and batches go by the clock, so a busy machine raises the share.
"""

import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

from tests.benchmarks import Figure
from tests.integrations.inspect_helpers import ROOT, environment

SAMPLES = 1000
ROUNDS = 3


def _measure(folder):
    """Runs in a process of its own, and prints its times."""
    import evalsinks_inspect
    from tests.integrations import inspect_runs

    spent = {"calls": [], "threads": [], "closing": []}

    def timed(call, clock, into):
        async def wrapper(*arguments):
            start = clock()
            await call(*arguments)
            spent[into].append(clock() - start)

        return wrapper

    def run_thread(thread, run=threading.Thread.run):
        if thread.name.startswith("evalsinks"):
            ours.append(thread)
        run(thread)
        if thread in ours:
            spent["threads"].append(time.thread_time())

    ours, hook = [], evalsinks_inspect.ResultsHook
    threading.Thread.run = run_thread
    for name in ("on_run_start", "on_task_start", "on_sample_end", "on_task_end"):
        setattr(hook, name, timed(getattr(hook, name), time.thread_time, "calls"))
    hook.on_run_end = timed(hook.on_run_end, time.perf_counter, "closing")
    wall, cpu = time.perf_counter(), time.process_time()
    inspect_runs.many(folder)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    for thread in ours:  # Idle ones end by themselves.
        thread.join()
    print(json.dumps({"wall": wall, "cpu": cpu, **{name: sum(times) for name, times in spent.items()}}))


def _run_once(streaming, bytecode, samples=SAMPLES):
    with tempfile.TemporaryDirectory() as folder:
        variables = {"SAMPLES": str(samples), "EVALSINKS_TO": f"{folder}/sink" if streaming else ""}
        variables |= {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-m", __name__, f"{folder}/logs"]
        output = subprocess.check_output(command, cwd=ROOT, env=environment(folder, **variables))
        reports = [json.loads(path.read_bytes())["report"] for path in Path(folder).glob("sink/*.json")]
        assert [len(report["samples"]) for report in reports] == [samples] * streaming
    return json.loads(output.splitlines()[-1])


def run():
    with tempfile.TemporaryDirectory() as bytecode:
        _run_once(True, bytecode, samples=1)  # Installed packages are compiled; a checkout may not be.
        pairs = [(_run_once(False, bytecode), _run_once(True, bytecode)) for _ in range(ROUNDS)]
    without, hooked = zip(*pairs, strict=True)
    costs = [each["calls"] + each["threads"] for each in hooked]
    share = median(100 * cost / (each["cpu"] - cost) for cost, each in zip(costs, hooked, strict=True))
    detail = f"{median(costs):.2f} s in {median(each['cpu'] for each in hooked):.1f} s"
    yield Figure("CPU time that the hook adds", share, "%", at_most=2, detail=detail)
    yield Figure("wait for the sink at the end", median(each["closing"] for each in hooked), "s")
    for what, runs in (("without the hook", without), ("with the hook", hooked)):
        walls = sorted(each["wall"] for each in runs)
        yield Figure(f"wall clock {what}", median(walls), "s", detail=f"{walls[0]:.1f} to {walls[-1]:.1f}")


if __name__ == "__main__":
    _measure(sys.argv[1])
