"""Benchmarks: `python -m tests.benchmarks [NAME ...]`.

Each `bench_NAME.py` has a function `run()` that yields `Figure`s. A ratio's two sides are measured in the same run.
"""

import gc
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""

    @property
    def missed(self):
        too_high = self.at_most is not None and self.value > self.at_most
        return too_high or (self.at_least is not None and self.value < self.at_least)


def best_cpu_seconds(*calls, rounds=7, loops=1):
    """The least CPU time of each call, with the collector off. Calls take turns, so noise hits them alike."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            gc.collect()
            gc.disable()
            start = time.process_time()
            for _ in range(loops):
                call()
            best[index] = min(best[index], (time.process_time() - start) / loops)
            gc.enable()
    return best
