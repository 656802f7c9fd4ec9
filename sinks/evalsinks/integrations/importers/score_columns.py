"""Which columns of a table are scores, and what their cells mean."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from evalsinks.integrations import tables
from evalsinks.integrations.mapping.verdicts import SOLE_SCORE, Score, read_score
from evalsinks.report.errors import ReportError
from evalsinks.report.record import Status

Cell = Score | Status

NESTED = "[...]"  # Stands in for a list, or an object that is nested too deeply.

_LARGEST_UNASKED = 1e6  # Phone, card and account numbers are not scores, and numbers are not scrubbed.
_GRADES = {"C", "I", "P", "N"}
_PASS, _FAIL, _UNREADABLE = Score(SOLE_SCORE, 1, True), Score(SOLE_SCORE, 0, False), Score(SOLE_SCORE, math.nan)
_WORDS: dict[str, Cell] = {
    **dict.fromkeys(("true", "yes", "pass", "passed", "correct"), _PASS),
    **dict.fromkeys(("false", "no", "fail", "failed", "incorrect"), _FAIL),
    **dict.fromkeys(("nan", "inf", "-inf", "infinity", "-infinity"), _UNREADABLE),
    **dict.fromkeys(("n/a", "na", "<na>", "null", "none", "-", "unverified"), "unverified"),
    **dict.fromkeys(("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"), "unverified"),
    **dict.fromkeys(("", "skip", "skipped"), "skipped"),
    "error": "error",
}
_PASS_FLAGS = {"pass", "passed", "correct", "iscorrect", "success", "ok"}
# A name that ends in one of these describes the case, whatever its cells look like: an answer can be 42, yes or C.
_NOT_A_SCORE = re.compile(
    r"(^|_)(input|output|prompt|question|query|answer|response|completion|expected|actual|reference|target|gold|truth"
    r"|prediction|predicted|pred|label|ideal|solution|choice|text|context|content|message|reason|explanation|note"
    r"|comment|id|idx|index|number|no|seed|row|version|temperature|date|time|timestamp|at|year|age|phone|zip|code"
    r"|pin|ssn|account|card|password|secret|key|token|salary|unnamed|metadata|config|setting|param)s?(_?\d+)?$"
    r"|^(y_true|vars|)$"
)
_NESTING = re.compile(r"(?<=\w)\.(?=[^\W\d])")
_NAMED_AS_SCORES = re.compile(r"score|metric|grade|verdict|assert", re.IGNORECASE)
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|[\W_]+")


class Column(NamedTuple):
    name: str
    cells: list[str]
    place: Callable[[int], str]


def describes_the_case(name: str) -> bool:
    """What is nested in such a field, as `input.amount` is, describes the case too."""
    return any(_NOT_A_SCORE.search(_WORD_START.sub("_", part).strip("_").lower()) for part in _NESTING.split(name))


def looks_like_scores(cells: Sequence[str]) -> bool:
    """Whether at least half of the values are verdicts or modest numbers. One bad cell must not hide a column."""
    counts = Counter(cell for cell in cells if isinstance(_WORDS.get(cell.casefold(), _PASS), Score))
    if counts and counts.keys() <= _GRADES:
        return True
    scores = sum(count for cell, count in counts.items() if cell.casefold() in _WORDS or _is_modest(cell))
    return scores > 0 and scores * 2 >= counts.total()


def may_hide_scores(column: Column) -> bool:
    """Of a column that does not look like scores: whether leaving it out without a word could lose some."""
    cells = set(column.cells)
    if NESTED in cells and _NAMED_AS_SCORES.search(column.name):
        return True
    has_some = any(_WORDS.get(cell.casefold()) in (_PASS, _FAIL) or _is_modest(cell) for cell in cells)
    return has_some and not describes_the_case(column.name)


def has_fractions(column: Column) -> bool:
    return any(not value.is_integer() for cell in set(column.cells) for value in tables.readings(cell))


def _is_modest(cell: str) -> bool:
    return any(abs(value) < _LARGEST_UNASKED for value in tables.readings(cell))


def read_cells(column: Column, decimal: tables.Mark | None, delimiter: str) -> list[Cell]:
    values = tables.numbers(column.cells, decimal=decimal, delimiter=delimiter, place=column.place)
    is_flag = tables.column_key(column.name) in _PASS_FLAGS and set(values) <= {0, 1, None}
    read: list[Cell] = []
    for index, (cell, value) in enumerate(zip(column.cells, values, strict=True)):
        if value is not None:
            read.append(Score(SOLE_SCORE, value, bool(value) if is_flag else None))
        elif (word := read_score(cell) if cell in _GRADES else _WORDS.get(cell.casefold())) is not None:
            read.append(word)
        else:
            rule = "a score must be a number, true or false, pass or fail, or empty"
            raise ReportError(
                f"{rule}; if this column has no scores, list those that do with --score-column", column.place(index)
            )
    return read
