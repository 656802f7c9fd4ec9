"""Every command that handles results, as a whole process with its start-up, on inputs of three sizes.

`COMMANDS=send,ls` chooses some, and `ROUNDS` sets how many runs the best is taken from.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks import Figure

ROUNDS = int(os.environ.get("ROUNDS", "5"))
SAMPLES = (10, 5_000, 50_000)  # In one report. The last is about 60 MB.
FILES = (1, 500, 5_000)  # Of ten samples each.
EVALSINKS = [sys.executable, "-m", "evalsinks_service"]
YARDSTICK = [sys.executable, "-c", "import aiobotocore.session"]

CASES = [
    ("send {}.json --state-dir scratch/state --to scratch/out", SAMPLES, "samples"),
    ("send {} --state-dir scratch/state --to scratch/out", FILES, "files"),
    ("validate {}.json", SAMPLES, "samples"),
    ("validate {}", FILES, "files"),
    ("redact {}.json", SAMPLES, "samples"),
    ("show {}.json", SAMPLES, "samples"),
    ("compare {0}.json {0}-later.json", SAMPLES, "samples"),
    ("ls {}", FILES, "files"),
    ("outbox ls --state-dir {}-pending", FILES, "payloads"),
]
WITHOUT_INPUT = ["check scratch/out", "--help", "send --help"]

# In a process of its own, since a child's peak memory starts at its parent's.
MAKE_INPUTS = f"""
from pathlib import Path
from tests.benchmarks.workload import document
import sys
top = Path(sys.argv[1])
for samples in {SAMPLES}:
    (top / f"{{samples}}.json").write_bytes(document(samples))
    (top / f"{{samples}}-later.json").write_bytes(document(samples, seed=2))
for files in {FILES}:
    (top / str(files)).mkdir()
    for index in range(files):
        (top / str(files) / f"r{{index}}.json").write_bytes(document(10, index, f"r{{index}}"))
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float

    def __str__(self):
        return f"{self.seconds * 1000:,.0f} ms, {self.cpu_seconds * 1000:,.0f} ms of CPU, {self.megabytes:,.0f} MB"


def _cost(command, folder, status=0):
    shutil.rmtree(folder / "scratch", ignore_errors=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment["EVALSINKS_STATE_DIR"] = str(folder / "state")
    start = time.perf_counter()
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        _, ended, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(ended) == status, command
    peak = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak)


def _best(folder, *commands, rounds=ROUNDS):
    """The commands take turns, so noise hits them alike."""
    costs = [[_cost(command, folder) for command in commands] for _ in range(rounds)]
    return [Cost(*map(min, zip(*own, strict=True))) for own in zip(*costs, strict=True)]


def _start_up(folder, what, arguments):
    own, yardstick = _best(folder, [*EVALSINKS, *arguments.split()], YARDSTICK, rounds=2 * ROUNDS)
    detail = f"{own}; against {yardstick}"
    return Figure(f"{what}, against importing aiobotocore", own.seconds / yardstick.seconds, "times", 1, detail=detail)


def _at_three_sizes(folder, template, sizes, unit):
    name = template.partition(" {")[0].partition(" --")[0]
    yield _start_up(folder, f"{name}, {sizes[0]} {unit}", template.format(sizes[0]))
    large, larger = _best(folder, *([*EVALSINKS, *template.format(size).split()] for size in sizes[1:]))
    for size, cost in zip(sizes[1:], (large, larger), strict=True):
        yield Figure(f"{name}, {size:,} {unit}", size / cost.seconds, f"{unit}/s", detail=str(cost))
    yield Figure(f"{name}, time for ten times the {unit}", larger.seconds / large.seconds, "times", at_most=10)
    yield Figure(f"{name}, memory for ten times the {unit}", larger.megabytes / large.megabytes, "times", at_most=10)


def _leave_pending(folder):
    (folder / "blocked").touch()
    for files in FILES:
        arguments = f"send {files} --to blocked/out --wait 0 --state-dir {files}-pending"
        _cost([*EVALSINKS, *arguments.split()], folder, status=3)


def _is_chosen(arguments):
    chosen = os.environ.get("COMMANDS")
    return not chosen or arguments.split()[0] in chosen.split(",")


def run():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        subprocess.run([sys.executable, "-c", MAKE_INPUTS, folder], check=True)
        if _is_chosen("outbox"):
            _leave_pending(folder)
        for case in CASES:
            if _is_chosen(case[0]):
                yield from _at_three_sizes(folder, *case)
        for arguments in filter(_is_chosen, WITHOUT_INPUT):
            yield _start_up(folder, arguments.removesuffix(" scratch/out"), arguments)
