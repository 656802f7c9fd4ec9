"""A user's table, as columns of text or of the types that its file states."""

import glob
import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import duckdb
import numpy as np
import pandas as pd

from evalsinks.analytics.cells import Spelling
from evalsinks.analytics.dataset import Dataset, connect
from evalsinks.analytics.errors import AnalyticsError
from evalsinks.integrations.importers import ImportOptions
from evalsinks.integrations.importers.score_table import TOTALS
from evalsinks.integrations.tables import Row, as_text, column_key, open_table, readings


def read_table(path: Path, options: ImportOptions, expect: Collection[str]) -> Dataset:
    """Parquet, JSON Lines or CSV, told apart by content and name. `expect` helps to find a header below a title."""
    notices: list[str] = []
    with path.open("rb") as stream:
        start = stream.read(64)
        if start.startswith(b"PAR1"):
            return _parquet(path)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise AnalyticsError("the file is a workbook or an archive; save it as CSV, Parquet or JSON Lines")
        opening = start.decode(json.detect_encoding(start), "ignore").lstrip("\ufeff \t\r\n")
        if opening.startswith("{") or path.suffix.lower() in (".jsonl", ".ndjson"):
            frame, spelling = _json_lines(stream, options)
        else:
            frame, spelling = _csv(stream, options, expect, notices)
    if frame.empty:
        raise AnalyticsError("the table has no rows")
    dataset = Dataset.from_frame(frame, path.stem)
    dataset.spelling, dataset.notices = spelling, notices
    return dataset


def _parquet(path: Path) -> Dataset:
    connection = connect()
    try:
        connection.read_parquet(glob.escape(str(path.absolute())), hive_partitioning=False).create("source")
    except duckdb.Error:
        pass
    else:
        return Dataset(path.stem, connection)
    raise AnalyticsError("the Parquet file is damaged or cut short")


def _csv(
    stream: BinaryIO, options: ImportOptions, expect: Collection[str], notices: list[str]
) -> tuple[pd.DataFrame, Spelling]:
    with open_table(stream, encoding=options.encoding, expect=expect) as table:
        rows = list(table.rows)
    if rows and not "".join(rows[0].cells).strip("-:"):  # A rule under the header, or units where there are none.
        del rows[0]
    while len(rows) > 1 and _ends_in_totals(rows):
        notices.append(f"line {rows.pop().line:,} is left out, as a row of totals")
    named = [name.casefold() for name in table.header if name]
    if len(set(named)) < len(named):
        raise AnalyticsError("two columns have the same name; rename one")
    grid = np.array([row.cells for row in rows], dtype=object).reshape(len(rows), len(table.header))
    grid[grid == ""] = None
    columns = {
        name or f"column_{place + 1}": pd.array(grid[:, place], dtype="str")
        for place, name in enumerate(table.header)
        if name or any(grid[:, place])
    }
    return pd.DataFrame(columns), Spelling(options.decimal, table.delimiter, [row.line for row in rows])


def _ends_in_totals(rows: Sequence[Row]) -> bool:
    word, *figures = filter(None, rows[-1].cells)
    place = rows[-1].cells.index(word)
    is_marked = column_key(word) in TOTALS and all(row.cells[place] != word for row in rows[:-1])
    return is_marked and all(map(readings, figures))


def _json_lines(stream: BinaryIO, options: ImportOptions) -> tuple[pd.DataFrame, Spelling]:
    try:
        with as_text(stream, options.encoding) as text:
            records = {number: _record(line, number) for number, line in enumerate(text, 1) if line.strip()}
    except UnicodeError:
        records = None
    if records is None:
        raise AnalyticsError("the file is not UTF-8 text; save it as UTF-8, or name its encoding with --encoding")
    names = dict.fromkeys(name for record in records.values() for name in record if name)
    columns = {name: _column(record.get(name) for record in records.values()) for name in names}
    return pd.DataFrame(columns), Spelling(options.decimal, ",", list(records))


def _record(line: str, number: int) -> dict[str, Any]:
    try:
        record = json.loads(line.lstrip("\ufeff"), parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise AnalyticsError(f"line {number:,} is not one JSON object")
    return record


def _column(given: Iterable[object]) -> Any:
    values: list[Any] = list(given)
    kinds = {type(value) for value in values if value is not None}
    if kinds == {bool}:
        return pd.array(values, dtype="boolean")
    if kinds and kinds <= {int, float} and all(abs(value or 0) < 2**53 for value in values):
        return pd.array(values, dtype="Int64" if kinds == {int} else "Float64")
    texts = (value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False) for value in values)
    return pd.array([text.encode(errors="replace").decode() if text else None for text in texts], dtype="str")
