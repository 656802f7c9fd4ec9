"""From what the user names to a dataset."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from anyio.from_thread import start_blocking_portal

from evalsinks.analytics.dataset import Dataset
from evalsinks.analytics.errors import AnalyticsError
from evalsinks.analytics.runs import RUN_COLUMNS
from evalsinks.analytics.tables import read_table
from evalsinks.delivery.sink import SinkError
from evalsinks.destinations.reading import open_results
from evalsinks.destinations.urls import has_scheme
from evalsinks.integrations.importers import ImportOptions, NotResultsError, read_results, without_companions
from evalsinks.integrations.tables import column_key
from evalsinks.redaction.redactor import Redactor
from evalsinks.report import keys
from evalsinks.report.errors import ReportError
from evalsinks.report.model import Report
from evalsinks.state import SettingsError, StrPath

Run = tuple[Iterable[Report], str]

_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".pq", ".jsonl", ".ndjson"}
_ONE_IN_STORE = re.compile(r"([^?]+://[^?]+)/([^/?]+)\.json(\?.*)?")


def load_data(
    *sources: StrPath,
    needs: Sequence[Collection[str]] = (),
    options: ImportOptions | None = None,
    redactor: Redactor | None = None,
) -> Dataset:
    """One table, or any number of runs: files that `send` reads, and folders or buckets of stored runs. This blocks.

    `needs` holds each report's mandatory columns. A table is imported as a run where that suits more reports.
    """
    if not sources:
        raise AnalyticsError("there is no data; name a run or a table with --data, or try --example")
    reader = _Reader(options or ImportOptions())
    path = Path(sources[0])
    if len(sources) > 1 or path.suffix.lower() not in _TABLE_SUFFIXES or not path.is_file():
        return reader.dataset(sources, redactor)
    with _naming(path):
        table = read_table(path, reader.options, [name for names in needs for name in names])
    # The importer guesses what a flat table's columns mean. That suits only reports on results in general.
    needs = needs if _is_nested(path) else [names for names in needs if "scenario_id" in names]
    if _served(RUN_COLUMNS, needs) > _served(table.source.columns, needs):
        with suppress(AnalyticsError):
            return reader.dataset(sources, redactor)
    return table


def _served(columns: Collection[str], needs: Sequence[Collection[str]]) -> int:
    present = set(map(column_key, columns))
    return sum(present.issuperset(map(column_key, names)) for names in needs)


def _is_nested(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rb'\{.*":\s*\{', file.readline(1 << 20)) is not None


class _Reader:
    def __init__(self, options: ImportOptions) -> None:
        self.options = options
        self._notices: list[str] = []

    def dataset(self, sources: Sequence[StrPath], redactor: Redactor | None) -> Dataset:
        dataset = Dataset.from_runs((run for source in sources for run in self._runs(os.fspath(source))), redactor)
        dataset.notices += self._notices
        return dataset

    def _runs(self, source: str) -> Iterator[Run]:
        path = Path(source)
        with _naming(source):
            if has_scheme(source) and not path.exists():
                one = _ONE_IN_STORE.fullmatch(source)
                yield from self._stored(one[1] + (one[3] or ""), unquote(one[2])) if one else self._stored(source)
            elif path.is_dir():
                yield from self._stored(path.absolute())
            elif path.suffix == ".json" and (path.parent / "runs" / path.stem).is_dir():
                # Only the store knows how a live run ended, and where its parts are.
                yield from self._stored(path.parent.absolute(), keys.checked_id(path.stem))
            else:
                yield from self._file(path)

    def _file(self, path: Path) -> list[Run]:
        return [([report], status) for report, status in read_results(path, self.options, warn=self._notices.append)]

    def _stored(self, store: StrPath, id: str | None = None) -> Iterator[Run]:
        """Oldest first, and one part in memory at a time."""
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(open_results(store)) as results:
            entries, skipped, _ = ([], [], None) if id else portal.call(results.list)
            for each in [id] if id else [entry.id for entry in reversed(entries)]:
                entry, parts = portal.call(results.load_parts, each)

                async def next_part() -> Report | None:
                    return await anext(parts, None)  # noqa: B023

                yield _named(store, iter(lambda: portal.call(next_part), None)), entry.status
        if id or entries:
            self._notices += [f"{item.id}.json was left out: {item.reason}" for item in skipped]
        elif isinstance(store, Path):
            yield from self._other_runners(store)

    def _other_runners(self, folder: Path) -> Iterator[Run]:
        files = sorted(path for path in folder.rglob("[!.]*") if path.suffix in (".json", ".jsonl", ".eval"))
        for path in without_companions(files):
            with _naming(path.name), suppress(NotResultsError):
                yield from self._file(path)


def _named(source: StrPath, parts: Iterable[Report]) -> Iterator[Report]:
    with _naming(source):
        yield from parts


@contextmanager
def _naming(source: StrPath) -> Iterator[None]:
    try:
        yield
    except NotResultsError as error:
        problem = f"{error}; a table is given alone, in a file named .csv, .tsv, .jsonl or .parquet"
    except (ReportError, SettingsError, SinkError) as error:
        problem = str(error)
    except OSError as error:
        problem = error.strerror or "cannot be read"
    else:
        return
    shown = "the store" if "://" in os.fspath(source) else os.fspath(source)  # A URL can hold a credential.
    raise AnalyticsError(f"{shown}: {problem}") from None
