"""Telling what a programmer wrote in a message from what the program put there.

The written part is among the constants of the code that is logging. What lies between those constants, as in an
f-string, is judged by its variable's name, by the words before it and by its shape.
"""

import dis
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from types import CodeType, FrameType
from typing import NamedTuple

from evalsinks.redaction.events import arguments, policy

_CALLERS = 6  # Enough to see past a helper, and past the wrappers that monitoring agents put around `logging`.
_PLUMBING = frozenset({"logging", "structlog", "evalsinks"})
_REMEMBERED = 10_000
_PLACEHOLDER = re.compile(r"(%(?:\(\w+\))?[-#0+*.\d]*[a-zA-Z]|\{[^{}]*\})")
_NAME = re.compile(r"(?<=[({])\w+")
_has_letter = re.compile(r"[^\W\d_]").search

written: set[str] = set()
"""Messages that have been found whole in the source, and need no second look."""


class Logged(NamedTuple):
    """A message that may be any text at all, as in `log.info(reply)`. `place` says where to find the call."""

    text: str
    place: str = ""
    caller: FrameType | None = None
    """Only if the call was made on another thread."""


def of_log(text: str, place: str, caller: FrameType | None) -> str:
    """Only what is seen to be written passes."""
    if kept := from_source(text, caller):
        return kept
    return text if policy.passes_by_shape(text) else f"{policy.TEXT} at {place}" if place else policy.TEXT


def vouched(text: str) -> str:
    if len(written) >= _REMEMBERED:
        written.clear()
    written.add(text)
    return text


class _Template:
    """Made from written pieces that alternate with the name of each value, if it has one."""

    def __init__(self, parts: Sequence[str]) -> None:
        self.pieces, self.marks = [parts[0]], list[str | None]()
        for name, piece in zip(parts[1::2], parts[2::2], strict=True):
            if self.marks and not self.pieces[-1]:  # Nothing parts two values, so they are one.
                self.marks[-1], self.pieces[-1] = self.marks[-1] or policy.mark_for_name(name), piece
            else:
                self.marks.append(policy.mark_for_name(name))
                self.pieces.append(piece)
        self.has_word = any(map(_has_letter, self.pieces))

    @cached_property
    def _rulings(self) -> list[tuple[str | None, str | None]]:
        """For each value: if it is text, and if it is a whole number."""
        pieces = [piece.replace("%", "%%") for piece in self.pieces]
        by_words = zip(*(arguments.rulings_in(placeholder.join(pieces)) for placeholder in ("%s", "%d")), strict=True)
        return [(mark or text, mark or number) for mark, (text, number) in zip(self.marks, by_words, strict=True)]

    def masked(self, text: str) -> str | None:
        """The text with its values judged, or None if it does not fit."""
        first, *middle, last = self.pieces
        inner = text[len(first) : len(text) - len(last)]
        if not (text.endswith(last, len(first)) and (values := _parted(inner, middle))):
            return None
        if not all(map(policy.is_plain_identifier, values)):
            # Where the pieces fit in two ways, a value might be a word cut from a sentence.
            backwards = _parted(inner[::-1], [piece[::-1] for piece in reversed(middle)])
            values = [
                value if value == other[::-1] and policy.passes_by_shape(value) else policy.TEXT
                for value, other in zip(values, reversed(backwards), strict=True)
            ]
        for value, rulings, piece in zip(values, self._rulings, [*middle, last], strict=True):
            ruling = rulings[value.isdigit()]
            first += (arguments.by_ruling(ruling, value) if ruling else value) + piece
        return first


def _parted(text: str, pieces: Sequence[str]) -> list[str]:
    """What lies around the earliest of each piece in turn; nothing if one is missing."""
    values = []
    for piece in pieces:
        value, found, text = text.partition(piece)
        if not found:
            return []
        values.append(value)
    return [*values, text]


class _Source:
    """The strings of one function, and its module's constants that it names."""

    def __init__(self, frame: FrameType) -> None:
        self._code = frame.f_code
        self.is_plumbing = str(frame.f_globals.get("__name__")).partition(".")[0] in _PLUMBING
        named = [frame.f_globals.get(name) for name in self._code.co_names if name.isupper()]
        self.literals = {*_strings(self._code.co_consts), *(value for value in named if type(value) is str)}

    @cached_property
    def templates(self) -> list[_Template]:
        """Several may fit. Those that name a private value come first, and then those with most written text."""
        found = [*_f_strings(self._code)]
        for literal in self.literals:
            parts = [part.replace("%%", "%") for part in _PLACEHOLDER.split(literal)]
            parts[1::2] = [name[0] if (name := _NAME.search(each)) else "" for each in parts[1::2]]
            found.append(parts)
            if literal.endswith((" ", ":", "=")) and _has_letter(literal):
                found.append([literal, "", ""])  # As in `"said " + reply`.
            if literal.startswith((" ", ":")) and _has_letter(literal):
                found.append(["", "", literal])
        made = [_Template(parts) for parts in found if len(parts) > 1 and any(parts[::2])]
        return sorted(made, key=lambda each: (not any(each.marks), -sum(map(len, each.pieces)), each.pieces))


def _f_strings(code: CodeType) -> Iterator[list[str]]:
    """Each part of one is a constant or a formatted value, so only those need following on the stack."""
    depth, depth_at, name = 0, dict[int, int](), ""
    stack: dict[int, list[str]] = {}
    for step in dis.get_instructions(code):
        depth = depth_at.get(step.offset, depth)
        if step.opcode in dis.hasjrel:
            depth_at[step.argval] = depth + dis.stack_effect(step.opcode, step.arg, jump=True)
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        text = step.argval if step.opname.startswith("LOAD_") and type(step.argval) is str else ""
        if step.opname == "LOAD_CONST":
            stack[depth] = [text]
        elif step.opname.startswith("FORMAT_"):
            stack[depth] = ["", name, ""]
        elif step.opname == "BUILD_STRING":
            parts = [""]
            for place in range(depth, depth + step.argval):
                first, *rest = stack.get(place, [""])
                parts[-1:] = [parts[-1] + first, *rest]
            yield parts
        name = text


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
        elif isinstance(constant, str):
            yield constant


# By the code's id, since hashing code reads all of it. A source keeps its code alive.
_sources: dict[int, _Source] = {}


def from_source(text: str, frame: FrameType | None = None) -> str | None:
    """The message as it may leave, or None if the code that is logging shows no sign of it."""
    frame, distance = frame or sys._getframe(1), 0
    while frame and distance < _CALLERS:
        source = _sources.get(id(frame.f_code)) or _learn(frame)
        if not source.is_plumbing:
            if text in source.literals:
                return vouched(text)
            for template in source.templates:
                # Punctuation alone fits too many messages by chance.
                may_fit = text.startswith(template.pieces[0]) and (template.has_word or not distance)
                if may_fit and (masked := template.masked(text)):
                    return masked
            distance += 1
        frame = frame.f_back
    return None


def _learn(frame: FrameType) -> _Source:
    if len(_sources) >= _REMEMBERED:
        _sources.clear()
    return _sources.setdefault(id(frame.f_code), _Source(frame))
