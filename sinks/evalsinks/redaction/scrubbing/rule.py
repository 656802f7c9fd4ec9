"""What a built-in rule is, and how it finds its values."""

import re
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from evalsinks.redaction.scrubbing.automata import Pattern
from evalsinks.redaction.scrubbing.blocks import Span

# RE2 cannot look around, so a pattern takes in the byte beside its value. The edge of a text is such a byte.
BREAK = r"[^A-Za-z0-9]"

_LONG_COUNT = re.compile(r"\{(?:[2-9]\d|\d{3,}),\}")
_CONTEXT = 72
_JUDGED = 512  # Checks use `re`, so they see a bounded start of the value.
_SECOND_LOOK = 96


class Candidate(msgspec.Struct, frozen=True, gc=False):
    """A pattern's match, with what stands beside it in the same text. Each character stands for one byte."""

    before: str
    value: str
    after: str


class Rule(NamedTuple):
    """One way to recognise one kind of value."""

    kind: str
    pattern: str
    """RE2 syntax, over bytes. The value is the first group that took part, or else the whole match."""
    confirm: Callable[[Candidate], object] | None = None
    """The value is masked only if this returns something true."""
    trim: Callable[[Candidate], str] | None = None
    """Returns the start of a value whose pattern can run on too far."""
    also: str | None = None
    """A second pattern that the value must hold. It turns down most candidates before any Python runs."""

    def trigger(self) -> str:
        """A pattern that matches wherever this one does. Its counts are shorter, so it compiles faster."""
        return _LONG_COUNT.sub("{10,}", self.pattern)


class Matcher:
    """A rule, ready to run."""

    def __init__(self, rule: Rule, rank: int) -> None:
        self._rule, self._rank = rule, rank
        self._pattern = Pattern(rule.pattern)
        self._also = Pattern(rule.also) if rule.also else None

    def find(self, block: bytes) -> list[Span]:
        if self._also and not self._also.search(block):
            return []
        spans, position, groups = [], 0, self._pattern.groups()
        while match := self._pattern.search(block, position):
            start, end = max(map(match.span, groups)) if groups else match.span()
            if kept := self._kept(block, start, end):
                spans.append((start, start + kept, self._rank, self._rule.kind))
            # What was turned down may hold the start of a real match. Looking again at its tail alone stays linear.
            position = max(start + kept, end - _SECOND_LOOK) if kept or start > match.span()[0] else end
        return spans

    def _kept(self, block: bytes, start: int, end: int) -> int:
        confirm, trim = self._rule.confirm, self._rule.trim
        if self._also and not self._also.search(block, start, end):
            return 0
        if confirm is None and trim is None:
            return end - start
        value = block[start:end].decode("latin-1")
        if not value.strip("\xfe"):  # Only a marker.
            return 0
        before = block[max(start - _CONTEXT, 0) : start].decode("latin-1").rpartition("\xff")[2]
        after = block[end : end + _CONTEXT].decode("latin-1").partition("\xff")[0]
        if trim and (kept := trim(Candidate(before, value, after))) != value:
            value, after = kept, value[len(kept) :] + after
        judged = value.replace("\xfe", "")[:_JUDGED]  # Without the markers that it holds.
        return len(value) if judged and (confirm is None or confirm(Candidate(before, judged, after))) else 0
