"""Reading a column of text as numbers or as true and false."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from evalsinks.analytics.errors import AnalyticsError
from evalsinks.analytics.schema import Kind
from evalsinks.integrations import tables
from evalsinks.report.errors import ReportError

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\u2013", "\u2014"}
_NO_VERDICT = _MISSING | {"error", "unverified", "skipped", "target_error"}
_TRUTH = {
    **dict.fromkeys(["true", "yes", "y", "t", "pass", "passed", "correct", "1", "1.0", "1,0", "1.00"], True),
    **dict.fromkeys(["false", "no", "n", "f", "fail", "failed", "incorrect", "0", "0.0", "0,0", "0.00"], False),
}
# A postcode, or a phone, card or account number, is text: as a number it would lose digits and escape scrubbing.
_CODE = re.compile(r"0\d+|\+?\d{9,}")


class Spelling(NamedTuple):
    """How a table writes its numbers, and the line of each row in its file."""

    decimal: tables.Mark | None = None
    delimiter: str = ","
    lines: Sequence[int] = ()

    def place(self, index: int) -> str:
        return f"line {self.lines[index]:,}" if self.lines else f"row {index + 1:,}"


def read(texts: Sequence[str], kind: Kind | None, spelling: Spelling, name: str) -> Any:
    """The cells as an array of the kind. With no kind, as what they all are, or None if that is text."""
    words = {text: text.strip().lower() for text in dict.fromkeys(texts)}
    filled = [text for text, word in words.items() if word not in _MISSING]
    if kind == "boolean" or (
        kind is None and {words[text] for text in filled} in ({"true"}, {"false"}, {"true", "false"})
    ):
        odd = [text for text in filled if words[text] not in _TRUTH and words[text] not in _NO_VERDICT]
        _refuse(odd, texts, spelling, f"column {name} must hold true or false, pass or fail, yes or no, or 1 or 0")
        return pd.array([_TRUTH.get(words[text]) for text in texts], dtype="boolean")
    if kind is None and not (filled and all(tables.readings(text) and not _CODE.fullmatch(text) for text in filled)):
        return None
    try:
        values = tables.numbers(texts, decimal=spelling.decimal, delimiter=spelling.delimiter, place=spelling.place)
    except ReportError as error:
        raise AnalyticsError(f"column {name}, {error}") from None
    known = dict(zip(texts, values, strict=True))
    odd = [text for text in filled if (value := known[text]) is None or not math.isfinite(value)]
    _refuse(odd, texts, spelling, f"column {name} must hold numbers")
    whole = kind is None and all(text.lstrip("-").isdecimal() for text in words)
    return pd.array(values, dtype="Int64" if whole else "Float64")


def _refuse(odd: Sequence[str], texts: Sequence[str], spelling: Spelling, rule: str) -> None:
    if odd:
        raise AnalyticsError(f"{rule}; {spelling.place(texts.index(odd[0]))} does not")
