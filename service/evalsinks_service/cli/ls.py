"""`evalsinks ls`."""

import os
import shutil
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number as Range

from evalsinks import FileSink, SettingsError, SinkError, Summary, list_results_blocking
from evalsinks.destinations.reading import Entry, Listing, Skipped
from evalsinks.destinations.urls import sink_from_url
from evalsinks_service.cli import document, output, sources
from evalsinks_service.cli.document import Name, TableBlock, Text
from evalsinks_service.cli.options import AsJson, Setup
from evalsinks_service.cli.output import Styled
from evalsinks_service.cli.tables import Number

STATUS_STYLES = {"completed": "", "running": "cyan", "cancelled": "yellow", "interrupted": "yellow", "failed": "red"}
_ROWS_ON_A_TERMINAL = 30
_SKIPPED_SHOWN = 5
_NARROWEST = 16


def ls(
    url: Annotated[str | None, Parameter("URL", help="A folder or bucket. The default is where `send` writes.")] = None,
    /,
    *,
    setup: Setup = Setup(),
    limit: Annotated[
        int | None,
        Parameter(
            validator=Range(gte=0), metavar="N", help="Only the newest N, or with 0 all. A terminal gets 30 by default."
        ),
    ] = None,
    after: Annotated[str | None, Parameter(metavar="NEXT", help="Go on from the `next` of a JSON page.")] = None,
    suite: Annotated[str | None, Parameter(metavar="NAME", help="Only this suite.")] = None,
    target: Annotated[str | None, Parameter(metavar="NAME", help="Only this target.")] = None,
    as_json: AsJson = False,
) -> None:
    url, scrub = url or sources.default_store(setup), setup.redactor.scrub
    if isinstance(sink := sink_from_url(url), FileSink) and not os.path.isdir(sink.path):
        hint = "; to read one file, use `evalsinks show`" if os.path.exists(sink.path) else ""
        raise SettingsError(f"{setup.shown(url)}: there is no such folder{hint}")
    if limit is None and sys.stdout.isatty() and not as_json:
        limit = _ROWS_ON_A_TERMINAL
    suites, targets = (name and {name, scrub(name)} for name in (suite, target))

    def is_wanted(entry: Entry) -> bool:
        return (not suites or entry.suite in suites) and (not targets or entry.target in targets)

    try:
        listing = _scrubbed(list_results_blocking(url, limit=limit or None, after=after, where=is_wanted), scrub)
    except SinkError as error:
        raise SettingsError(f"{setup.shown(sink.name)}: {error}") from None
    if as_json:
        results = [{**entry._asdict(), **figures(entry.summary)} for entry in listing.entries]
        skipped = [each._asdict() for each in listing.skipped]
        output.print_json({"results": results, "skipped": skipped, "next": listing.next})
    else:
        _print(listing, setup.shown(sink.name))


def _scrubbed(listing: Listing, scrub: Callable[[str], str]) -> Listing:
    """Another program may have put a report there."""
    entries = [e._replace(id=scrub(e.id), suite=scrub(e.suite), target=scrub(e.target)) for e in listing.entries]
    time, _, id = (listing.next or "").partition(":")
    skipped = [Skipped(scrub(each.id), each.reason) for each in listing.skipped]
    # Where the id cannot be shown, the next page starts a little early rather than miss a result.
    return Listing(entries, skipped, listing.next if scrub(id) == id else f"{int(time) + 1}:")


def figures(summary: Summary) -> dict[str, object]:
    return {"samples": summary.samples, "pass_rate": pass_rate(summary)}


def pass_rate(summary: Summary) -> float | None:
    """Passes, as a share of the verdicts."""
    verdicts = _count(summary, "pass") + _count(summary, "fail")
    return _count(summary, "pass") / verdicts if verdicts else None


def _count(summary: Summary, status: str) -> int:
    return sum(entry.count for entry in summary.assessments if entry.status == status)


def age(moment: datetime) -> str:
    return output.age((datetime.now(UTC) - moment).total_seconds())


def _print(listing: Listing, place: str) -> None:
    if listing.entries:
        headings = ["Id", "Status", "Suite", "Target", "Samples", "Pass", "Errors", "Age"]
        table = TableBlock(headings, [_row(entry) for entry in listing.entries])
        more = [document.line("There may be older results; --limit 0 shows all.")] if listing.next else []
        document.print_text([[_fitted(table) if sys.stdout.isatty() else table, *more]])
    else:
        output.say(f"No results in {place}. This lists what evalsinks has stored there, and not in folders below it.")
    sys.stdout.flush()
    for entry in listing.entries:
        for remark in entry.remarks:
            output.complain(f"{entry.id}: {remark}")
    for each in listing.skipped[:_SKIPPED_SHOWN]:
        output.complain(f"left out {each.id}: {each.reason}")
    if (others := len(listing.skipped) - _SKIPPED_SHOWN) > 0:
        output.complain(f"left out {others:,} more; --json lists them")


def _row(entry: Entry) -> list[Text]:
    return [
        Name(entry.id),
        Styled(entry.status, STATUS_STYLES[entry.status]),
        Name(entry.suite),
        Name(entry.target),
        document.whole(entry.summary.samples),
        document.percent(pass_rate(entry.summary)),
        document.whole(entry.summary.target_errors + _count(entry.summary, "error")),
        Number(age(entry.updated)),
    ]


def _fitted(table: TableBlock) -> TableBlock:
    """Where a row is too wide, its suite and target go on a line under the id."""
    columns = zip(table.headings, *table.rows, strict=True)
    widths = [2 + max(len(cell.text if isinstance(cell, Styled) else cell) for cell in each) for each in columns]
    available = shutil.get_terminal_size().columns
    if sum(widths) - 2 <= available:
        return table
    room = max(available - widths[1] - sum(widths[4:]), _NARROWEST) - 2
    rows: list[list[Text]] = []
    for id, status, suite, target, *rest in table.rows:
        about = _about(str(suite), str(target), room)
        rows += [[id, status, *rest], [Styled(f"  {about}", "dim"), *[""] * (1 + len(rest))]]
    return TableBlock([*table.headings[:2], *table.headings[4:]], rows)


def _about(suite: str, target: str, room: int) -> str:
    """Targets tend to differ at their ends, as in a model's size, so a long one loses its start."""
    for_suite = max(room // 4, room - len(target) - 2)
    suite = suite if len(suite) <= for_suite else f"{suite[: for_suite - 1]}…"
    for_target = room - len(suite) - 2
    target = target if len(target) <= for_target else f"…{target[1 - for_target :]}"
    return f"{suite}, {target}" if target else suite
