"""Inspect AI's tasks and samples, as they are in its logs."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from evalsinks.integrations.mapping import names, samples
from evalsinks.integrations.mapping.verdicts import PassRules, read_scores
from evalsinks.report.model import Finding, Sample
from evalsinks.report.record import TargetError
from evalsinks.report.runs import EndStatus

STATUSES: Mapping[str, EndStatus] = {"success": "completed", "cancelled": "cancelled", "error": "failed"}
SPEC_FIELDS = ("eval_id", "task_id", "run_id", "task", "task_version", "model", "scorers")
TOKEN_FIELDS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_tokens": "input_tokens_cache_read",
    "cache_creation_tokens": "input_tokens_cache_write",
    "reasoning_tokens": "reasoning_tokens",
}
_LIMITS = {"context", "time", "working", "message", "token", "turn", "cost", "operator", "custom"}


class Outcome(NamedTuple):
    """All that is read of a sample. `scorers` are those that began; they matter only if `needs_events`."""

    id: str
    epoch: int
    values: Mapping[str, object]
    usage: Mapping[str, Mapping[str, object]]
    seconds: object
    error: TargetError | None
    limit: str | None
    scorers: list[str]


def needs_events(scores: object, error: object) -> bool:
    """Only events tell a scorer's error from a solver's, and a scorer that declined from one that never ran."""
    return not scores or error is not None


def outcome_of(sample: Mapping[str, Any]) -> Outcome:
    """Read a sample, or its summary, in which `error` and `limit` are text."""
    scores, error, limit = sample.get("scores") or {}, sample.get("error"), sample.get("limit")
    if sample.get("score"):  # Version 1 had one scorer, which only the log's results name.
        scores = {"": sample["score"]}
    events = (sample.get("transcript") or sample).get("events") or () if needs_events(scores, error) else ()
    if error is not None:
        error = samples.error_class(error if isinstance(error, str) else error.get("message") or "")
    return Outcome(
        id=names.of_id(sample["id"]),
        epoch=int(sample.get("epoch", 1)),
        values={name: score.get("value") for name, score in scores.items()},
        usage=sample.get("model_usage") or {},
        seconds=sample.get("total_time"),
        error=error,
        limit=limit.get("type") if isinstance(limit, dict) else limit,
        scorers=scorers_begun((event.get("event"), event.get("type"), event.get("name")) for event in events),
    )


def scorers_begun(events: Iterable[tuple[object, object, object]]) -> list[str]:
    """From each event's kind, type and name. Older logs have steps in place of spans."""
    begun = (str(name) for kind, of, name in events if of == "scorer" and kind in ("span_begin", "step"))
    return list(dict.fromkeys(begun))


class Task:
    """One execution of a task, from the `SPEC_FIELDS` of its `eval`."""

    def __init__(self, spec: Mapping[str, Any], rules: PassRules, sole_scorer: str = "score") -> None:
        own_id = spec.get("eval_id") or f"{spec.get('task_id', '')}-{spec.get('run_id', '')}"
        self.id = names.file_name(own_id)
        self.suite = names.name(f"{spec['task']}@{spec.get('task_version', 0)}")
        self.target = names.name(spec["model"])
        self._model, self._rules, self._sole_scorer = spec["model"], rules, sole_scorer
        declared = (each.get("score_name") or each["name"].rpartition("/")[2] for each in spec.get("scorers") or ())
        self._declared = list(dict.fromkeys(declared))

    def sample(self, outcome: Outcome) -> Sample:
        trial, values, error = outcome.epoch - 1, outcome.values, outcome.error
        if error is not None and not values and (error == "cancelled" or not outcome.scorers):
            return samples.failed(outcome.id, trial, error)
        assessments = [
            assessment
            for name, value in values.items()
            for assessment in self._rules.assess(name or self._sole_scorer, read_scores(value))
        ]
        codes = [f"inspect.limit.{outcome.limit if outcome.limit in _LIMITS else 'other'}"] if outcome.limit else []
        if error is not None and outcome.scorers and outcome.scorers[-1] not in values:
            assessments.append(samples.without_scores(outcome.scorers[-1], "error"))
        elif error is not None:  # Scored in spite of it. Inspect counts those scores, so they are kept.
            codes.append(f"inspect.error.{error}")
        elif not values and outcome.scorers:
            assessments = [samples.without_scores(name, "skipped") for name in outcome.scorers]
        elif not values:
            assessments = [samples.without_scores(name, "unverified") for name in self._declared]
        used = outcome.usage.get(self._model) or {}
        evidence = samples.usage(self.target, **{ours: used.get(theirs) for ours, theirs in TOKEN_FIELDS.items()})
        findings = [Finding(code=code, severity="low") for code in codes]
        return samples.assessed(outcome.id, trial, assessments, evidence + samples.latency(outcome.seconds), findings)
