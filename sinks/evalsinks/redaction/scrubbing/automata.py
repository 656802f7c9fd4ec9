"""RE2, made to fail closed and to survive a fork. Its matching takes linear time, which `re` does not promise."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

# The public wrapper triples the cost of a short match, and its cache would hand a parent's automata to a forked child.
from re2 import _re2

_UNANCHORED = _re2.RE2.Anchor.UNANCHORED
_MEMORY = 64 << 20


class EngineError(Exception):
    """RE2 refused a pattern or could not finish a search."""


def _options(*, utf8: bool) -> Any:
    options = _re2.RE2.Options()
    options.encoding = options.Encoding.UTF8 if utf8 else options.Encoding.LATIN1
    options.max_mem = _MEMORY
    options.log_errors = False  # It would print the pattern, which may be a secret.
    return options


class _Automaton:
    """Compiled on first use, and again in a forked child."""

    def __init__(self) -> None:
        self._compiled: Any = None
        _automata.add(self)


class Pattern(_Automaton):
    """One regular expression, over bytes."""

    def __init__(self, source: str, *, utf8: bool = False) -> None:
        super().__init__()
        self._source, self._utf8 = source, utf8

    def search(self, data: bytes, start: int, end: int) -> list[tuple[int, int]]:
        """The span of the first match and those of its groups, with (-1, -1) for each that is absent."""
        return (self._compiled or self._compile()).Match(_UNANCHORED, data, start, end)  # type: ignore[no-any-return]

    def group_number(self, name: str) -> int:
        """The number of the named group, or 0 (the whole match) if there is none."""
        groups: dict[bytes, int] = dict((self._compiled or self._compile()).NamedCapturingGroups())
        return groups.get(name.encode(), 0)

    def _compile(self) -> Any:
        compiled = _re2.RE2(self._source.encode(errors="surrogatepass"), _options(utf8=self._utf8))
        if not compiled.ok():
            raise EngineError
        self._compiled = compiled
        return compiled


class Gate(_Automaton):
    """Many regular expressions, of which one pass over the bytes tells which match."""

    def __init__(self, sources: Sequence[str], *, utf8: bool = False) -> None:
        super().__init__()
        self._sources, self._utf8 = sources, utf8

    def fired(self, data: bytes) -> list[int]:
        """The positions of the expressions that match, in no order."""
        fired: list[int] = (self._compiled or self._compile()).Match(data)
        # RE2 reports a failure as no match, so the set ends with an expression that always matches.
        if not fired:
            raise EngineError
        fired.remove(len(self._sources))
        return fired

    def _compile(self) -> Any:
        compiled = _re2.Set(_UNANCHORED, _options(utf8=self._utf8))
        added = [compiled.Add(source.encode(errors="surrogatepass")) for source in (*self._sources, r"\z")]
        if -1 in added or not compiled.Compile():
            raise EngineError
        self._compiled = compiled
        return compiled


_automata: weakref.WeakSet[_Automaton] = weakref.WeakSet()
_inherited: list[Any] = []


def _abandon_inherited() -> None:
    # Another thread of the parent may have held an automaton's lock or been changing its cache, so the child
    # neither uses nor frees them.
    for automaton in _automata:
        _inherited.append(automaton._compiled)
        automaton._compiled = None


os.register_at_fork(after_in_child=_abandon_inherited)
