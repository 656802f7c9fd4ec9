"""Reading a column of text as numbers or as true and false."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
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


def has_words(texts: Iterable[str]) -> bool:
    """Whether these cells are enough to show that a column of no stated kind is text."""
    return any(text.strip().lower() not in (*_MISSING, "true", "false") and not _is_number(text) for text in texts)


def _is_number(text: str) -> bool:
    return bool(tables.readings(text)) and not _CODE.fullmatch(text)


def read(column: Any, kind: Kind | None, spelling: Spelling, name: str) -> Any:
    """An array of texts as one of the kind. With no kind, as what they all are, or None if that is text."""
    codes, distinct = pd.factorize(column)
    values = _distinct(
        list(distinct), kind, spelling, name, lambda index: spelling.place(int(np.argmax(codes == index)))
    )
    return None if values is None else values.take(codes)


def _distinct(texts: list[str], kind: Kind | None, spelling: Spelling, name: str, place: Callable[[int], str]) -> Any:
    def refuse(odd: Iterable[str], rule: str) -> None:
        for text in odd:
            raise AnalyticsError(f"column {name} must hold {rule}; {place(texts.index(text))} does not")

    words = {text: text.strip().lower() for text in texts}
    filled = [text for text, word in words.items() if word not in _MISSING]
    if kind == "boolean" or (kind is None and filled and all(words[text] in ("true", "false") for text in filled)):
        odd = (text for text in filled if words[text] not in _TRUTH and words[text] not in _NO_VERDICT)
        refuse(odd, "true or false, pass or fail, yes or no, or 1 or 0")
        return pd.array([_TRUTH.get(word) for word in words.values()], dtype="boolean")
    if kind is None and not (filled and all(map(_is_number, filled))):
        return None
    try:
        values = tables.numbers(texts, decimal=spelling.decimal, delimiter=spelling.delimiter, place=place)
    except ReportError as error:
        raise AnalyticsError(f"column {name}, {error}") from None
    known = dict(zip(texts, values, strict=True))
    refuse((text for text in filled if (value := known[text]) is None or not math.isfinite(value)), "numbers")
    whole = kind is None and all(text.lstrip("-").isdecimal() for text in texts)
    return pd.array(values, dtype="Int64" if whole else "Float64")
