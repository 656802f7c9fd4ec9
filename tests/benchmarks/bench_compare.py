"""Comparing two reports, against decoding both. The sides have different seeds, so nearly every case differs."""

import json

from evalsinks import Gate, compare, decode
from tests.benchmarks import Figure, best_cpu_seconds, workload


def _one_trial_each(document):
    parsed = json.loads(document)
    for number, sample in enumerate(parsed["report"]["samples"]):
        sample.update(scenario_id=f"case-{number:07d}", trial_index=0)
    return json.dumps(parsed, separators=(",", ":")).encode()


def _figures(what, documents, loops):
    reports = [decode(document) for document in documents]
    decoding, comparing, gating = best_cpu_seconds(
        lambda: [decode(document) for document in documents],
        lambda: compare(*reports),
        lambda: Gate().judge(compare(*reports)),
        rounds=3,
        loops=loops,
    )
    detail = (
        f"{comparing * 1000:,.1f} ms against {decoding * 1000:,.1f} ms of CPU; {gating * 1000:,.1f} ms with the gate"
    )
    yield Figure(f"{what}: compare, to decoding both once", comparing / decoding, "x", at_most=2, detail=detail)


def run():
    large = [workload.document(50_000, seed) for seed in (1, 2)]
    yield from _figures("50,000 samples, two trials each", large, 1)
    yield from _figures("50,000 samples, one trial each", list(map(_one_trial_each, large)), 1)
    yield from _figures("100 samples", [workload.document(100, seed) for seed in (3, 4)], 50)
