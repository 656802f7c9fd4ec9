"""JSON of any size, a piece at a time.

The standard library parses each piece. Unlike the streaming parsers, it reads the NaN and the lone surrogates that
runners write.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

from evalsinks.report.errors import ReportError, TooLargeError

MAX_VALUE_CHARS = 512 << 20
_CHUNK = 1 << 20
_MARGIN = 32  # A token that the buffer's end cuts can parse, or fail, this far before the end.
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_parse = json.JSONDecoder().raw_decode

Plan = Mapping[tuple[str, ...], Callable[[Any], object]]


class JsonStream:
    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._buffer, self._at, self._ended, self._lines_dropped = "", 0, False, 0
        self._counted = 0

    @property
    def line(self) -> int:
        """The line of the next character."""
        self._lines_dropped += self._buffer.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._lines_dropped + 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or self._ended:
                return self._buffer[self._at : self._at + 1]
            self._read_more()

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _parse(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _MARGIN
                if self._ended or not cut:
                    self._at = error.pos
                    problem = self._syntax_problem(error.msg.startswith("Unterminated"))
                    break
            except RecursionError:
                problem = "is nested too deeply"
                break
            except ValueError:
                problem = "holds a number with too many digits"
                break
            else:
                if self._ended or end <= len(self._buffer) - _MARGIN:
                    self._at = end
                    return value
            self._read_more()
        raise ReportError(f"the file {problem}")

    def values(self) -> Iterator[tuple[int, Any]]:
        """The rest of a JSON Lines file, each value with its line."""
        while self.peek():
            yield self.line, self.value()

    def items(self) -> Iterator[tuple[int, Any]]:
        """The elements of the array that comes next, each with its line."""
        for _ in self._entries("[", "]"):
            self.peek()
            yield self.line, self.value()

    def pruned(self, plan: Plan, path: tuple[str, ...] = ()) -> Any:
        """The next value. Where the plan has a function for an array, each object in it is replaced as it is read."""
        if self.peek() == "[" and path in plan:
            return [plan[path](item) if isinstance(item, dict) else item for _, item in self.items()]
        if self.peek() != "{" or not any(planned[: len(path)] == path for planned in plan):
            return self.value()
        found = {}
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise ReportError(f"the file {self._syntax_problem()}")
            key = self.value()
            self._expect(":")
            found[key] = self.pruned(plan, (*path, key))
        return found

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._at += 1
                yield
        self._expect(closing)

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise ReportError(f"the file {self._syntax_problem()}")
        self._at += 1

    def _syntax_problem(self, unterminated: bool = False) -> str:
        line = self.line
        if unterminated or not self.peek():
            return f"is cut short: its JSON stops at line {line:,}"
        return f"is not valid JSON at line {line:,}"

    def _read_more(self) -> None:
        self._lines_dropped, self._counted = self.line - 1, 0
        rest = self._buffer[self._at :]
        if len(rest) >= MAX_VALUE_CHARS:
            raise TooLargeError(f"the file holds one value of more than {MAX_VALUE_CHARS >> 20} MiB")
        more = self._text.read(min(max(_CHUNK, 3 * len(rest)), MAX_VALUE_CHARS - len(rest)))
        self._buffer, self._at, self._ended = rest + more, 0, not more
