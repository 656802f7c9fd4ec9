import pytest

from evalsinks import Failure
from evalsinks.delivery.retry import MAX_BYTES_IN_FLIGHT, Attempt, RetryPolicy

DOWN, REJECTED, DONE = Attempt(Failure("unavailable")), Attempt(Failure("rejected")), Attempt()


def fail(policy, times, *, payload=None):
    """One after another, 100 seconds apart. Returns the time of the last."""
    for number in range(times):
        policy.record(DOWN, payload or number, now := 100.0 * number, now)
    return now


def test_a_healthy_sink_has_room_up_to_its_concurrency_and_bytes():
    policy = RetryPolicy(4)
    assert [policy.has_room(count, 0) for count in (0, 3, 4)] == [True, True, False]
    assert [policy.has_room(1, size) for size in (MAX_BYTES_IN_FLIGHT - 1, MAX_BYTES_IN_FLIGHT)] == [True, False]
    assert policy.pause(0) == 0


@pytest.mark.parametrize(("failures", "longest"), [(2, 0.2), (3, 0.4), (8, 12.8), (9, 15), (5000, 15)])
def test_the_pause_doubles_with_jitter_up_to_fifteen_seconds(failures, longest):
    policy = RetryPolicy(4)
    now = fail(policy, failures)
    assert longest / 2 - 1e-6 <= policy.pause(now) <= longest + 1e-6
    assert policy.pause(now + longest + 1e-6) == 0
    delays = {policy.delay(failures) for _ in range(50)}
    assert (len(delays), longest / 2 <= min(delays), max(delays) <= longest) == (50, True, True)


def test_a_failing_sink_is_probed_one_at_a_time_and_each_success_allows_one_more():
    policy = RetryPolicy(3)
    now, widths = fail(policy, 2), []
    assert (policy.concurrency, policy.error) == (1, DOWN.failure)
    for attempt in (DONE, REJECTED, DONE):
        policy.record(attempt, "next", now, now)
        widths.append(policy.concurrency)
    assert (widths, policy.error, policy.failures, policy.pause(now)) == ([2, 3, 3], None, 0, 0)


def test_one_payload_that_keeps_failing_does_not_pause_the_sink():
    policy = RetryPolicy(4)
    assert policy.pause(fail(policy, 20, payload="poison")) == 0


def test_attempts_under_way_together_are_one_failure_and_the_third_is_announced_once():
    policy = RetryPolicy(4)
    rounds = [[policy.record(DOWN, number, at, at + 1) for number in range(4)] for at in (0, 10, 20, 30)]
    assert (policy.failures, [sum(announced) for announced in rounds]) == (4, [0, 0, 1, 0])


@pytest.mark.parametrize(("asked", "kept"), [(30, 30), (10**9, 600)])
def test_retry_after_holds_within_reason_through_a_success_and_a_shutdown(asked, kept):
    policy = RetryPolicy(4)
    policy.record(Attempt(Failure("throttled"), retry_after=asked), "a", 0, 0)
    policy.record(DONE, "b", 0, 0)
    policy.begin_shutdown(0.05)
    assert policy.pause(0) == kept


def test_shutting_down_ends_the_pause_and_shortens_every_later_one():
    policy = RetryPolicy(4)
    now = fail(policy, 20)
    policy.begin_shutdown(0.5)
    assert policy.pause(now) == 0
    policy.record(DOWN, "another", now, now)
    assert (policy.pause(now), policy.delay(20)) == (0.5, 0.5)


def test_a_shorter_pause_leaves_a_payloads_own_delay_alone():
    policy = RetryPolicy(4, max_pause=2)
    assert (policy.pause(fail(policy, 20)), policy.delay(20) >= 7.5) == (2, True)
