"""Every free string of a report, found from the model's own types so that a new field cannot be missed."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, filterfalse
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import inspect
from msgspec.structs import force_setattr

from evalsinks.report.errors import ReportError
from evalsinks.report.record import MAX_HASH_BYTES, MAX_NAME_BYTES, Record


class Column(NamedTuple):
    """One string field, the records that have it, and its distinct values."""

    field: str
    max_bytes: int | None
    role: str
    owners: Sequence[Record]
    values: set[str]

    def rewrite(self, changes: Mapping[str, str]) -> list[str]:
        """Change a private copy in place, which must then pass the rules again. Returns each text replaced."""
        replaced = []
        for owner in self.owners:
            if (old := getattr(owner, self.field)) in changes:
                force_setattr(owner, self.field, changes[old])
                replaced.append(old)
        return replaced


class _Plan(NamedTuple):
    texts: list[tuple[str, Callable[[Any], str], int | None, str]]
    children: list[tuple[str, Callable[[Any], Any], bool, "_Plan"]]


@cache
def _plan(cls: type) -> _Plan:
    plan, schema = _Plan([], []), inspect.type_info(cls)
    assert isinstance(schema, inspect.StructType)
    for field in schema.fields:
        kind, role = field.type, ""
        if isinstance(kind, inspect.Metadata):
            role = (kind.extra or {})["role"]
            kind = kind.type
        many = isinstance(kind, inspect.VarTupleType)
        if isinstance(kind, inspect.VarTupleType):
            kind = kind.item_type
        elif isinstance(kind, inspect.UnionType):
            kind = kind.types[0]
        if isinstance(kind, inspect.StrType) and role != "time":
            plan.texts.append((field.name, attrgetter(field.name), kind.max_length, role))
        elif isinstance(kind, inspect.StructType):
            plan.children.append((field.name, attrgetter(field.name), many, _plan(kind.cls)))
    return plan


def columns(records: Sequence[Record]) -> list[Column]:
    """The string fields of records of one type, and of everything inside them."""
    found: list[Column] = []
    pending = [(records, _plan(type(records[0])))] if records else []
    for owners, plan in pending:
        for field, get, max_bytes, role in plan.texts:
            found.append(Column(field, max_bytes, role, owners, set(map(get, owners))))
        for _, get, many, child in plan.children:
            if child.texts or child.children:
                inner = list(chain.from_iterable(map(get, owners)) if many else filter(None, map(get, owners)))
                if inner:
                    pending.append((inner, child))
    return found


def distinct(records: Sequence[Record]) -> set[str]:
    """The values of all the columns. Every report needs these, and few need to know where they came from."""
    return set(_collector(type(records[0]))(records)) if records else set()


@cache
def _collector(cls: type) -> Callable[[Sequence[Record]], list[str]]:
    """The plan as plain nested loops, which run three times as fast as walking it. Only field names go into them."""

    def lines(plan: _Plan, depth: int) -> Iterator[str]:
        indent, record, inner = " " * (depth + 1), f"record{depth}", f"record{depth + 1}"
        for field, *_ in plan.texts:
            yield f"{indent}found.append({record}.{field})"
        for field, _, many, child in plan.children:
            if body := list(lines(child, depth + 1)):
                source = f"{record}.{field}"
                yield indent + (f"for {inner} in {source}:" if many else f"if ({inner} := {source}) is not None:")
                yield from body

    source = [
        "def collect(records):",
        " found = []",
        " for record1 in records:",
        *lines(_plan(cls), 1),
        " return found",
    ]
    namespace: dict[str, Callable[[Sequence[Record]], list[str]]] = {}
    exec("\n".join(source), namespace)
    return namespace["collect"]


def check_lengths(records: Sequence[Record], path: str = "") -> None:
    """Hold strings to their limits in bytes. `path` names the sequence, or is empty for a lone record."""
    wide = filterfalse(str.isascii, distinct(records))  # For the rest, msgspec's count of characters was right.
    if max(map(len, map(str.encode, wide)), default=0) <= MAX_HASH_BYTES:  # The lowest limit.
        return
    for column in columns(records):
        limit = column.max_bytes
        if limit is None or max(map(len, column.values)) * 4 <= limit:
            continue
        if max(map(len, map(str.encode, column.values))) > limit:
            owner = next(o for o in column.owners if len(getattr(o, column.field).encode()) > limit)
            place = next(place for place, record in _walk(records, path) if record is owner)
            raise ReportError(f"must be at most {limit:,} bytes of UTF-8", f"{place}.{column.field}".lstrip("."))


def _walk(records: Sequence[Record], path: str, many: bool = True) -> Iterator[tuple[str, Record]]:
    for index, record in enumerate(records):
        place = f"{path}[{index}]" if path and many else path
        yield place, record
        for field, get, holds_many, _ in _plan(type(record)).children:
            if inner := get(record):
                yield from _walk(inner if holds_many else [inner], f"{place}.{field}", holds_many)


def shorten(text: str, max_bytes: int, ending: str) -> str:
    """Cut the text so that it fits with `ending` after it."""
    return text.encode()[: max_bytes - len(ending.encode())].decode(errors="ignore") + ending


def fit(text: str, max_bytes: int = MAX_NAME_BYTES) -> str:
    """The text if it fits; otherwise its start and a digest, so that distinct names stay distinct."""
    raw = text.encode()
    return text if len(raw) <= max_bytes else shorten(text, max_bytes, "~" + hashlib.sha256(raw).hexdigest()[:16])
