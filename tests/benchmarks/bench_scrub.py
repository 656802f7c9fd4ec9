"""Scrubbing, beside Logfire's scrubber, and what it adds to sealing a report.

Needs the `bench` extra. Only Logfire's scrubber is used: nothing is configured or sent. Within a workload no string
repeats, and the scrubber keeps no results, so every call scans everything.
"""

import json
import random
import uuid
from functools import partial
from pydoc_data.topics import topics

from evalsinks.redaction.scrubbing import Scrubber
from tests.benchmarks import Figure, best_cpu_seconds, workload
from tests.support import secrets

MODELS = ("gpt-4o-2024-08-06", "claude-sonnet-4-5-20250929", "meta-llama/Llama-3.3-70B-Instruct", "gemini-2.5-pro")


def ids(rng, count):
    def one(index):
        return rng.choice([
            f"case-{index:07d}",
            f"support/refund-{rng.getrandbits(40):010x}",
            str(uuid.UUID(int=rng.getrandbits(128))),
            f"{rng.getrandbits(128):032x}",
            f"judge/relevance-{index}@v{rng.randrange(9)}",
            f"call_{''.join(rng.choices(secrets.ALNUM, k=24))}",
        ])  # fmt: skip

    return [one(index) for index in range(count)]


def log_lines(rng, count):
    def one(index):
        return (
            f"2026-12-01T10:{rng.randrange(60):02}:{rng.randrange(60):02}.{rng.randrange(10**6):06}Z "
            f"{rng.choice(['INFO', 'INFO', 'WARNING', 'DEBUG'])} worker-{rng.randrange(16)} evals.runner: "
            f"{' '.join(rng.choices(workload.WORDS, k=6))} sample=case-{index:07d} model={rng.choice(MODELS)} "
            f"trace_id={rng.getrandbits(128):032x} request_id=req_{rng.getrandbits(96):024x} "
            f"input_tokens={rng.randrange(4000)} latency={rng.random() * 4:.3f} path=/v1/chat/completions status=200"
        )

    return [one(index) for index in range(count)]


def prose(rng, count):
    """4 KB of paragraphs drawn from the language reference that ships with Python: English, with code in it."""
    paragraphs = [part for topic in topics.values() for part in topic.split("\n\n")]
    return ["\n\n".join(rng.sample(paragraphs, 80))[:4096] for _ in range(count)]


def with_keys(rng, texts, share):
    texts = list(texts)
    for index in rng.sample(range(len(texts)), max(1, round(len(texts) * share))):
        texts[index] += f" {rng.choice(secrets.credentials(index)).value}"
    return texts


def strings_of(value):
    if isinstance(value, str):
        return {value}
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return set().union(*map(strings_of, children))


def beside_logfire(scrubber, rng):
    from logfire._internal.scrubbing import Scrubber as LogfireScrubber

    logfire = LogfireScrubber(None)
    loads = (("ids", ids(rng, 20_000), 3), ("log lines", log_lines(rng, 4_000), 10), ("prose", prose(rng, 500), 20))
    for name, clean, target in loads:
        texts = with_keys(rng, clean, 0.01)
        assert len(set(texts)) == len(texts)
        assert len(scrubber.changes(texts)) >= len(set(texts) - set(clean))
        ours, theirs = best_cpu_seconds(
            partial(scrubber.changes, texts), partial(logfire.scrub_value, ("attributes", "texts"), texts)
        )
        megabytes = sum(map(len, texts)) / 1e6
        detail = f"{megabytes / ours:.0f} MB/s against {megabytes / theirs:.1f}"
        yield Figure(f"{name}, 1% with a key, against Logfire", theirs / ours, "times", at_least=target, detail=detail)


def in_reports(scrubber, rng):
    large = sorted(strings_of(json.loads(workload.document(1000, seed=rng.randrange(10**6)))))
    small = sorted(strings_of(json.loads(workload.document(1))))[:12]
    loads = (large, with_keys(rng, large, 0), with_keys(rng, large, 1))
    clean, one, every = best_cpu_seconds(*(partial(scrubber.changes, texts) for texts in loads))
    yield Figure(f"the {len(large)} strings of a 1,000-sample report", clean * 1e3, "ms", at_most=1)
    yield Figure("the same, one with a key", one * 1e3, "ms", at_most=1)
    yield Figure("the same, each with a key", every * 1e6 / len(large), "µs a string")
    [seconds] = best_cpu_seconds(partial(scrubber.changes, small), loops=2000)
    yield Figure(f"the {len(small)} strings of one sample", seconds * 1e6, "µs", at_most=10)


def run():
    scrubber, rng = Scrubber(b"benchmark"), random.Random(2027)
    yield from beside_logfire(scrubber, rng)
    yield from in_reports(scrubber, rng)
