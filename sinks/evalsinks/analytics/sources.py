"""From what the user names to a dataset."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from evalsinks.analytics.dataset import Dataset
from evalsinks.analytics.errors import AnalyticsError
from evalsinks.analytics.runs import RUN_COLUMNS
from evalsinks.analytics.tables import read_table
from evalsinks.integrations.importers import ImportOptions, NotResultsError, read_results
from evalsinks.integrations.tables import column_key
from evalsinks.redaction.redactor import Redactor
from evalsinks.report.errors import ReportError
from evalsinks.report.model import Report
from evalsinks.state import StrPath

_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".pq", ".jsonl", ".ndjson"}


def load_data(
    *sources: StrPath,
    needs: Sequence[Collection[str]] = (),
    options: ImportOptions | None = None,
    redactor: Redactor | None = None,
) -> Dataset:
    """One table, or any number of runs: files that `send` reads, and folders or buckets of stored runs. This blocks.

    `needs` holds each report's mandatory columns. A table is imported as a run where that suits more reports.
    """
    options = options or ImportOptions()
    notices: list[str] = []
    if not sources:
        raise AnalyticsError("there is no data; name a run or a table with --data")

    def as_runs() -> Dataset:
        dataset = Dataset.from_runs((run for source in sources for run in _runs(source, options, notices)), redactor)
        dataset.notices += notices
        return dataset

    path = Path(sources[0])
    if len(sources) > 1 or path.suffix.lower() not in _TABLE_SUFFIXES or not path.is_file() or options.pass_if:
        return as_runs()
    with _naming(path):
        table = read_table(path, options, [name for names in needs for name in names])
    if _served(RUN_COLUMNS, needs) > _served(table.source.columns, needs):
        with contextlib.suppress(AnalyticsError):
            return as_runs()
    return table


def _served(columns: Collection[str], needs: Sequence[Collection[str]]) -> int:
    keys = set(map(column_key, columns))
    return sum(keys.issuperset(map(column_key, names)) for names in needs)


def _runs(source: StrPath, options: ImportOptions, notices: list[str]) -> Iterator[tuple[Iterable[Report], str]]:
    with _naming(source):
        yield from (([report], status) for report, status in read_results(source, options, warn=notices.append))


@contextlib.contextmanager
def _naming(source: StrPath) -> Iterator[None]:
    try:
        yield
    except NotResultsError as error:
        problem = f"{error}; a table is given alone, in a file named .csv, .tsv, .jsonl or .parquet"
    except (ReportError, AnalyticsError) as error:
        problem = str(error)
    except OSError as error:
        problem = error.strerror or "cannot be read"
    else:
        return
    raise AnalyticsError(f"{os.fspath(source)}: {problem}") from None
