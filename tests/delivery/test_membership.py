import pytest
from msgspec.structs import replace

from evalsinks.delivery.runs.journal import RunState
from evalsinks.delivery.runs.membership import BatchSpan, belonging
from evalsinks.report import times
from evalsinks.report.runs import RunHead


def at(minute):
    return (1_767_225_600 + 60 * minute) * 10**9


def head(minute, target="target"):
    return RunHead(id="r", suite="suite", target=target, started_at=times.from_nanos(at(minute)))


def batch(name, started, added, **names):
    return BatchSpan(f"runs/r/{name}.jsonl", head(started, **names), at(added), at(added))


OPEN = RunState(head=head(10), is_owner=True, stamp=0, began=at(10))
ENDED = replace(OPEN, status="completed", closed=at(20), ended_at=times.from_nanos(at(20)))
BATCHES = [
    batch("a-1", 1, 2),  # An earlier go's owner.
    batch("b-1", 10, 11),
    batch("c-1", 30, 31),  # A later go's.
    batch("jearly-1", 3, 4),
    batch("jfirst-1", 5, 6),
    batch("jfirst-2", 5, 12),
    batch("jslow-1", 19, 25),
    batch("jlate-1", 21, 22),
    batch("jother-1", 12, 13, target="other"),
]


def names(state, batches=BATCHES):
    return sorted(key.removeprefix("runs/r/").removesuffix(".jsonl") for key in belonging(state.manifest(), batches))


@pytest.mark.parametrize("given_start", [10, -10_000, 10_000])
def test_a_run_has_its_owners_batches_and_all_of_each_worker_that_overlapped_it(given_start):
    state = replace(ENDED, head=head(given_start))
    owners = [
        each._replace(head=state.head) if "/j" not in each.key and given_start != 10 else each for each in BATCHES
    ]
    assert names(state, owners) == ["b-1", "jfirst-1", "jfirst-2", "jslow-1"]


def test_a_run_under_way_has_no_end_yet():
    assert names(OPEN) == ["b-1", "c-1", "jfirst-1", "jfirst-2", "jlate-1", "jslow-1"]


def test_an_owners_batch_is_its_own_when_its_clock_has_stepped_back():
    assert names(ENDED, [batch("b-1", 10, -50)]) == ["b-1"]
