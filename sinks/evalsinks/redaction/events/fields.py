"""Copying an event's fields, keeping only what may leave. It never calls an unknown object's `repr` or `str`."""

import math
import numbers
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv6Address
from itertools import islice
from pathlib import PurePath
from typing import Any
from uuid import UUID

from evalsinks.redaction.events import exceptions, policy
from evalsinks.redaction.events.policy import is_plain_identifier

MAX_VALUES = 1000
MAX_DEPTH = 8
MAX_TEXT = 32_768
LONG_NUMBER = 10**12  # From here on, it could be a card's.
REST = "..."
"""The key that stands for the entries left out of a mapping."""

_MAX_INT = 2**63 - 1
_REMEMBERED_NAMES = 10_000
_BY_SHAPE, _ALLOWED, _DOUBTFUL, _UNFIT = "by shape", "allowed", "doubtful", "unfit"


class Names(dict[str, str]):
    """What each name means for its value: a mark, or one of the four rulings above."""

    def __init__(self, allowed: Collection[str]) -> None:
        self.allowed = frozenset(allowed)

    def __missing__(self, name: str) -> str:
        if not policy.can_be_a_name(name):
            return _UNFIT
        mark = policy.mark_for_name(name)
        ruling = _ALLOWED if name in self.allowed and mark != policy.CREDENTIAL else mark or _BY_SHAPE
        if ruling is _BY_SHAPE and policy.is_doubtful(name):
            ruling = _DOUBTFUL
        if len(self) >= _REMEMBERED_NAMES:
            self.clear()
        self[name] = ruling
        return ruling


class Copier:
    """For one event. `texts` gathers every string kept, which must all be scrubbed before the copy is stored."""

    __slots__ = ("_left", "_names", "exception", "texts")

    def __init__(self, names: Names) -> None:
        self._names = names
        self._left = MAX_VALUES
        self.texts: list[str] = []
        self.exception: BaseException | None = None
        """The first one among the values."""

    def mapping(self, given: dict[Any, Any], allowed: bool = False, depth: int = 0) -> dict[str, Any]:
        """`given` must be the caller's own copy."""
        names, texts = self._names, self.texts
        copy: dict[str, Any] = {}
        entries: Iterable[tuple[Any, Any]] = given.items()
        if len(given) > self._left:
            entries = [*islice(entries, max(self._left - 1, 0)), (REST, policy.TOO_LARGE)]
        self._left -= len(given)
        for key, value in entries:
            name = key if type(key) is str else as_name(key)
            ruling, kind = names[name], type(value)
            if ruling is _BY_SHAPE:
                # The common cases are here, since a call for each would double the cost of an event.
                if kind is str and is_plain_identifier(value):
                    texts.append(value)
                    copy[name] = value
                elif (kind is int and -LONG_NUMBER < value < LONG_NUMBER) or (kind is float and value - value == 0):
                    copy[name] = value
                elif kind is str:
                    copy[name] = self._text(value, allowed)
                else:
                    copy[name] = self._guarded(value, allowed, depth)
            elif ruling is _ALLOWED:
                copy[name] = self._guarded(value, True, depth)
            elif ruling is _DOUBTFUL:
                is_secret = kind is str and policy.is_credential(name, value)
                copy[name] = policy.CREDENTIAL if is_secret else self._guarded(value, allowed, depth)
            elif ruling is _UNFIT:
                copy[REST] = policy.TEXT
            else:
                copy[name] = ruling
                if self.exception is None and issubclass(kind, BaseException):
                    self.exception = value
        if "value" in copy:  # As in Kubernetes' variables, and in lists of headers or tags.
            copy["value"] = self._mark_after(given.get("name", given.get("key"))) or copy["value"]
        texts += copy
        return copy

    def _guarded(self, value: Any, allowed: bool, depth: int) -> object:
        kind = type(value)
        if value is None or kind is bool or (kind is int and -LONG_NUMBER < value < LONG_NUMBER):
            return value
        try:
            if kind is dict or kind is list:
                return self._container(value, allowed, depth + 1)
            return self._text(value, allowed) if kind is str else self._value(value, allowed, depth)
        except Exception:
            return policy.OBJECT

    def _value(self, value: Any, allowed: bool, depth: int) -> object:
        if type(value) is float:
            return _real(value)
        if isinstance(value, Enum):
            return self._text(value.value if isinstance(value.value, str) else value.name, allowed)
        if isinstance(value, str):
            return self._text(value, allowed)
        if isinstance(value, Mapping | list | tuple | set | frozenset | deque):
            return self._container(value, allowed, depth + 1)
        if isinstance(value, numbers.Integral):
            return self._integer(int(value))
        if isinstance(value, numbers.Real | Decimal):
            return _real(float(value))
        return self._other(value, allowed)

    def _other(self, value: Any, allowed: bool) -> object:
        if isinstance(value, BaseException):
            self.exception = value if self.exception is None else self.exception
            return self._text(exceptions.type_name(value), False)
        if isinstance(value, date | time):
            return self._text(value.isoformat(), False)
        if isinstance(value, timedelta):
            return _real(float(value.total_seconds()))
        if isinstance(value, UUID | PurePath | IPv4Address | IPv6Address):
            return self._text(str(value), allowed)
        if type(value).__module__ == "numpy" and type(value).__name__ in ("bool", "bool_"):
            return bool(value)
        return policy.OBJECT

    def _container(self, value: Any, allowed: bool, depth: int) -> object:
        if depth > MAX_DEPTH or self._left <= 0:
            return policy.TOO_LARGE
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            value = dict(zip(value._fields, value, strict=True))
        if type(value) is not list and isinstance(value, dict | Mapping):
            return self.mapping(dict(islice(value.items(), self._left + 1)), allowed, depth)
        items = list(islice(value, self._left + 1))
        if len(items) > self._left:
            items[self._left - 1 :] = [policy.TOO_LARGE]
        self._left -= len(items)
        copy, mark = [], None
        for item in items:  # Headers and options are often lists of a name and then its value.
            copy.append(mark or self._guarded(item, allowed, depth))
            mark = self._mark_after(item)
        return copy

    def _mark_after(self, item: object) -> str | None:
        is_name = type(item) in (str, bytes) and self._names[as_name(item)] is policy.CREDENTIAL
        return policy.CREDENTIAL if is_name else None

    def _text(self, given: str, allowed: bool) -> str:
        if len(given) > MAX_TEXT:
            return policy.TOO_LARGE if allowed else policy.TEXT
        if not (allowed or policy.passes_by_shape(given)):
            return policy.TEXT
        self.texts.append(text := as_plain(given))
        return text

    def _integer(self, number: int) -> object:
        if number.bit_length() > 256:
            return policy.TOO_LARGE
        if abs(number) >= LONG_NUMBER:
            self.texts.append(str(number))
        return number if abs(number) <= _MAX_INT else str(number)


def as_plain(text: str) -> str:
    """A `str` itself, not a subclass, and with no lone surrogate."""
    return text if type(text) is str and text.isascii() else str.encode(text, errors="backslashreplace").decode()


def _real(number: float) -> float | str:
    """JSON has no such numbers, and null would hide which it was."""
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def as_name(key: Any) -> str:
    if issubclass(type(key), Enum):  # Not `isinstance`, which asks the object, and a proxy may raise.
        key = key.value if isinstance(key.value, str) else key.name
    if type(key) is bytes:  # As in ASGI's headers.
        return key[:1024].decode("latin-1")
    if issubclass(type(key), str):
        return str.__str__(key)
    is_simple = key is None or type(key) in (bool, float, UUID, date) or (type(key) is int and abs(key) <= _MAX_INT)
    return str(key) if is_simple else policy.OBJECT
