"""From scores to assessments: no verdict is invented, and no score is lost."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from evalsinks.integrations.mapping import names
from evalsinks.report import scores as kept_scores
from evalsinks.report.errors import ReportError
from evalsinks.report.model import Assessment, Measurement
from evalsinks.report.record import Status, Unit
from evalsinks.report.samples import MAX_MEASUREMENTS

PASS_IF_VARIABLE = "EVALSINKS_PASS_IF"
SOLE_SCORE = "score"

_COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_RULE = re.compile(rf"([^<>=!]*)({'|'.join(_COMPARISONS)})\s*({_NUMBER})(?:\s*\Z|\s*[,;]\s*|\s+)", re.ASCII)
_NUMERIC = re.compile(_NUMBER, re.ASCII)
_LETTERS = {"C": (1.0, True), "I": (0.0, False), "P": (0.5, False), "N": (0.0, False)}
_WORDS = {"true": True, "yes": True, "false": False, "no": False}


class Score(NamedTuple):
    """One value of an evaluator. `passed` is the source's own verdict, and NaN stands for any unreadable value."""

    name: str
    value: float
    passed: bool | None = None
    unit: Unit = "ratio"


def read_score(value: object, name: str = SOLE_SCORE) -> Score:
    """Booleans and the grades C, I, P and N carry a verdict; numbers do not. Other text is never copied."""
    if isinstance(value, str):
        if value in _LETTERS:
            return Score(name, *_LETTERS[value])
        value = float(value) if _NUMERIC.fullmatch(value.strip()) else _WORDS.get(value.lower())
    if isinstance(value, bool):
        return Score(name, float(value), value)
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1024):
        return Score(name, float(value))
    return Score(name, math.nan)


def read_scores(value: object, name: str = SOLE_SCORE) -> list[Score]:
    """One score, or one for each element of a list or dictionary."""
    if isinstance(value, dict):
        return [read_score(element, str(key)) for key, element in value.items()]
    if isinstance(value, list | tuple):
        return [read_score(element, f"{name}[{index}]") for index, element in enumerate(value)]
    return [read_score(value, name)]


class _Rule(NamedTuple):
    name: str
    holds: Callable[[float, float], bool]
    bound: float


class PassRules:
    """Rules such as `f1>=0.5`, where the name is an evaluator's, a score's, `evaluator.score`, or left out.

    A rule with no name judges the numbers that nothing else does. A named one also overrides the source's verdict.
    """

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._rules = [rule for text in ([texts] if isinstance(texts, str) else texts) for rule in _parse(text)]
        self._matches: dict[tuple[str, str, bool], list[_Rule]] = {}

    def unused(self) -> list[int]:
        """The positions, from 1, of the named rules that have judged nothing so far."""
        used = {rule for rules in self._matches.values() for rule in rules}
        return [position for position, rule in enumerate(self._rules, 1) if rule.name and rule not in used]

    def assess(self, evaluator: str, scores: Sequence[Score], revision: str = "v1") -> list[Assessment]:
        """One assessment, followed by `evaluator#2` and so on if there are more scores than one can hold."""
        status = self._status(evaluator, scores)
        if len(scores) <= MAX_MEASUREMENTS:
            return [_assessment(evaluator, revision, status, scores)]
        shares = [scores[start : start + MAX_MEASUREMENTS] for start in range(0, len(scores), MAX_MEASUREMENTS)]
        return [
            _assessment(f"{evaluator}#{index + 1}" if index else evaluator, revision, status, share)
            for index, share in enumerate(shares)
        ]

    def _status(self, evaluator: str, scores: Sequence[Score]) -> Status:
        verdicts, ruled, unreadable, unreadable_ruled = [], False, False, False
        for score in scores:
            rules = self._rules and self._matching(evaluator, score.name, score.passed is not None)
            ruled = ruled or bool(rules)
            if not math.isfinite(score.value) and (rules or score.passed is None):
                unreadable, unreadable_ruled = True, unreadable_ruled or bool(rules)
            elif rules:
                verdicts += [rule.holds(score.value, rule.bound) for rule in rules]
            elif score.passed is not None:
                verdicts.append(score.passed)
        if not all(verdicts):
            return "fail"
        # An unreadable score might have failed, unless the rules show that it does not count.
        return "pass" if verdicts and not (unreadable_ruled if ruled else unreadable) else "unverified"

    def _matching(self, evaluator: str, score: str, has_verdict: bool) -> list[_Rule]:
        key = (evaluator, score, has_verdict)
        if key not in self._matches:
            own = {evaluator, f"{evaluator}.{score}", score} - ({SOLE_SCORE} - {evaluator})
            choices = [{name.casefold() for name in own}, *([] if has_verdict else [{score.casefold()}, {""}])]
            found = ([rule for rule in self._rules if rule.name in choice] for choice in choices)
            self._matches[key] = next(filter(None, found), [])
        return self._matches[key]


def _parse(text: str) -> list[_Rule]:
    rules, text, position = [], text.strip(), 0
    while position < len(text):
        if not (match := _RULE.match(text, position)):
            raise ReportError("a pass rule must be a name, one of >= > <= < == != and a number, as in f1>=0.5")
        rules.append(_Rule(match[1].strip().casefold(), _COMPARISONS[match[2]], float(match[3])))
        position = match.end()
    return rules


def _assessment(evaluator: str, revision: str, status: Status, scores: Sequence[Score]) -> Assessment:
    measured, kept = [], []
    for score in scores:
        measurement = Measurement(name=names.name(score.name), value=score.value, unit=score.unit)
        if status != "unverified" and math.isfinite(score.value):
            measured.append(measurement)
        else:
            kept.append(kept_scores.as_evidence(measurement))
    return Assessment(
        evaluator=names.name(evaluator), revision=revision, status=status, measurements=measured, evidence=kept
    )
