"""The codec and sealing, in yardsticks: the CPU time of `json.loads` plus `json.dumps` on the same document."""

import json
import random

from evalsinks import Redactor, decode, encode
from tests.benchmarks import Figure, best_cpu_seconds
from tests.benchmarks.workload import document


def _reshaped(change):
    parsed = json.loads(document(1000, seed=5))
    change(parsed["report"]["samples"])
    return json.dumps(parsed, ensure_ascii=False, separators=(",", ":")).encode()


def _renamed(name):
    def rename(samples):
        for sample in samples:
            sample["scenario_id"] = name(sample["scenario_id"])

    return rename


def _shuffle(samples):
    dice = random.Random(1)
    dice.shuffle(samples)
    for sample in samples:
        dice.shuffle(sample["assessments"])


def _documents():
    for samples in (10, 1000, 50_000):
        yield f"{samples:,} samples", document(samples)
    yield "1,000, non-ASCII ids", _reshaped(_renamed(lambda id: f"\u8fd4\u91d1-\u00e9-{id}"))
    yield "1,000, unsorted", _reshaped(_shuffle)
    yield "1,000, an email in every id", _reshaped(_renamed(lambda id: f"{id}@example.com"))


def run():
    redactor = Redactor(key="the benchmark's own key")
    for name, data in _documents():
        yardstick, round_trip, sealing = best_cpu_seconds(
            lambda data=data: json.dumps(json.loads(data)),
            lambda data=data: encode(decode(data)),
            lambda data=data: redactor.seal(decode(data)),
            rounds=3 if len(data) > 10**7 else 15,
            loops=max(1, 10**6 // len(data)),
        )
        yield Figure(f"decode and encode, {name}", round_trip / yardstick, "yardsticks", at_most=0.5)
        yield Figure(f"decode and seal, {name}", sealing / yardstick, "yardsticks", at_most=0.75)
