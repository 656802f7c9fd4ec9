"""Streams an Inspect AI run as it happens. `evalsinks_inspect` is the hook that calls this."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

from evalsinks.integrations import hook_settings
from evalsinks.integrations.live import Recorder, contained, warn_of_unused
from evalsinks.integrations.mapping import samples
from evalsinks.integrations.mapping.inspect_ai import SPEC_FIELDS, STATUSES, Outcome, Task, needs_events, scorers_begun
from evalsinks.integrations.mapping.verdicts import PassRules
from evalsinks.report.model import Sample

if TYPE_CHECKING:
    from inspect_ai.log import EvalLog, EvalSample, EvalSpec


class _Running(NamedTuple):
    task: Task
    seen: set[tuple[str, int]]


class Stream:
    """The tasks of one call to `eval`. Each becomes a live run, whose id is that of its log."""

    def __init__(self) -> None:
        settings = hook_settings.load()
        self._recorder = Recorder(settings=settings)
        self._running: dict[str, _Running] = {}
        self._rules = PassRules()
        with contained("the pass rules are ignored, so numbers will be unverified"):
            self._rules = PassRules(hook_settings.pass_if(settings))

    @classmethod
    def open(cls) -> Self | None:
        with contained("results will not be sent"):
            return cls()
        return None

    def start_task(self, eval_id: str, spec: "EvalSpec") -> None:
        with contained("a task's results will not be sent"):
            task = Task(spec.model_dump(include=set(SPEC_FIELDS)), self._rules)
            self._running[eval_id] = _Running(task, set())
            self._recorder.start(task.id, suite=task.suite, target=task.target)

    def add(self, eval_id: str, sample: "EvalSample") -> None:
        if running := self._running.get(eval_id):
            with contained("a sample could not be recorded"):
                outcome = _outcome_of(sample)
                if (key := (outcome.id, outcome.epoch)) in running.seen:  # An operator has requeued it.
                    self._recorder.replace(running.task.id, lambda: running.task.sample(outcome))
                else:
                    running.seen.add(key)
                    self._recorder.add(running.task.id, lambda: [running.task.sample(outcome)])

    def end_task(self, eval_id: str, log: "EvalLog") -> None:
        if running := self._running.pop(eval_id, None):
            # A retry takes over the samples that had finished, and calls no hook for them.
            may_lack_some = log.results is None or len(running.seen) < log.results.total_samples
            if may_lack_some and log.location and log.eval.config.log_samples is not False:
                self._recorder.add(running.task.id, partial(_unseen_samples, log.location, running))
            self._recorder.end(running.task.id, STATUSES.get(log.status, "interrupted"))

    async def close(self, error: BaseException | None) -> None:
        for running in self._running.values():
            self._recorder.end(running.task.id, "failed" if isinstance(error, Exception) else "cancelled")
        await self._recorder.close(hurried=error is not None and not isinstance(error, Exception))
        if error is None:
            warn_of_unused(self._rules)


def _outcome_of(sample: "EvalSample") -> Outcome:
    events = sample.events if needs_events(sample.scores, sample.error) else ()
    return Outcome(
        id=str(sample.id),
        epoch=sample.epoch,
        values={name: score.value for name, score in (sample.scores or {}).items()},
        usage={model: vars(usage) for model, usage in sample.model_usage.items()},
        seconds=sample.total_time,
        error=None if sample.error is None else samples.error_class(sample.error.message),
        limit=None if sample.limit is None else sample.limit.type,
        scorers=scorers_begun(
            (each.event, getattr(each, "type", None), getattr(each, "name", None)) for each in events
        ),
    )


def _unseen_samples(location: str, running: _Running) -> Iterator[Sample]:
    import fsspec  # Inspect's own way to its logs, which may be in a bucket.

    from evalsinks.integrations.importers.inspect_log import read_outcomes

    with fsspec.open(location, "rb", expand=False) as stream:
        for outcome in read_outcomes(stream, zipped=location.endswith(".eval")):
            if (outcome.id, outcome.epoch) not in running.seen:
                yield running.task.sample(outcome)
