"""Importing a 5,000-sample Inspect log, against Inspect's own `read_eval_log`.

Inspect writes the log, from a short run on its mock model whose samples are repeated under new ids. Each reading runs
in a fresh process, and is timed after its imports. Memory is the peak resident size that the reading adds.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks import Figure
from tests.integrations.inspect_helpers import ROOT, environment

SAMPLES = 5000
ROUNDS = 2

_ENLARGE = """
import sys
from inspect_ai.log import read_eval_log, write_eval_log
log = read_eval_log(sys.argv[1])
log.samples = [log.samples[n % len(log.samples)].model_copy(update={"id": n + 1}) for n in range(int(sys.argv[2]))]
for path in sys.argv[3:]:
    write_eval_log(log, path)
"""
_MEASURE = """
import json, resource, sys, time
import psutil
{setup}
before, start = psutil.Process().memory_info().rss, time.process_time()
count = len({read}.samples)
seconds = time.process_time() - start
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps([seconds, peak - before, count]))
"""
_OURS = _MEASURE.format(
    setup="from evalsinks.integrations.importers import read_reports", read="read_reports(sys.argv[1])[0]"
)
_THEIRS = _MEASURE.format(setup="from inspect_ai.log import read_eval_log", read="read_eval_log(sys.argv[1])")


def _python(*arguments, folder, **variables):
    # By way of a shell that forks: a direct child would inherit this process's peak memory as its own.
    command = ["sh", "-c", '"$@" || exit', "sh", sys.executable, *arguments]
    return subprocess.check_output(command, cwd=ROOT, env=environment(folder, **variables))


def run():
    with tempfile.TemporaryDirectory() as folder:
        _python("-m", "tests.integrations.inspect_runs", folder, "many", folder=folder, SAMPLES="50")
        logs = [f"{folder}/large.eval", f"{folder}/large.json"]
        _python("-c", _ENLARGE, next(Path(folder, "many").glob("*.eval")), str(SAMPLES), *logs, folder=folder)
        for log in logs:
            rounds = [
                [json.loads(_python("-c", code, log, folder=folder)) for code in (_OURS, _THEIRS)]
                for _ in range(ROUNDS)
            ]
            assert {count for pair in rounds for _, _, count in pair} == {SAMPLES}
            (our_time, our_memory, _), (their_time, their_memory, _) = map(min, zip(*rounds, strict=True))
            kind = f"{Path(log).suffix} ({os.path.getsize(log) / 1e6:.0f} MB)"
            detail = f"{our_time:.2f} s against {their_time:.2f} s of CPU"
            yield Figure(f"{kind}: speed, to read_eval_log's", their_time / our_time, "x", at_least=3, detail=detail)
            detail = f"{our_memory / 1e6:.0f} MB against {their_memory / 1e6:.0f} MB"
            yield Figure(f"{kind}: memory, to read_eval_log's", our_memory / their_memory, "x", 1 / 3, detail=detail)
