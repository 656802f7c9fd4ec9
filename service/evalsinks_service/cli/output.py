"""Printing. Text that came from a user or a store stays text: never markup, and never a terminal's escape."""

import io
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

if TYPE_CHECKING:
    from rich.console import Console

GATE_FAILED = 1
BAD_INPUT = 2
NOT_DELIVERED = 3
OWN_FAULT = 70
INTERRUPTED = 130

STATE_STYLES = {"delivered": "green", "pending": "yellow", "dead": "red"}
_QUIET_SECONDS = 0.5


class Refused(Exception):
    """Ends the command with `BAD_INPUT`, once the reason has been printed."""


class Styled(NamedTuple):
    text: str
    style: str


def prepare_streams() -> None:
    if sys.stdout is sys.__stdout__ and sys.stdout and not sys.stdout.isatty():
        pipe = io.BufferedWriter(_SurvivesClosedPipe(sys.stdout.fileno(), "w", closefd=False))
        sys.stdout = io.TextIOWrapper(pipe, sys.stdout.encoding, line_buffering=True)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


class _SurvivesClosedPipe(io.FileIO):
    """When the reader has gone, as in `| head`, the command still does its work and gives its own exit status."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def printable(text: str) -> str:
    """The text, with control and direction-changing characters spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    print(printable(text))


def complain(text: str) -> None:
    print(f"evalsinks: {printable(text)}", file=sys.stderr)


def explain(error: Exception) -> str:
    """Our own errors quote no content. Of the system's, only the cause is shown."""
    return (error.strerror or str(error)).lower() if isinstance(error, OSError) else str(error)


def print_json(value: object) -> None:
    print(msgspec.json.format(json.dumps(msgspec.to_builtins(value)), indent=2))  # json escapes all but ASCII.


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 1000  # A log is searched, so a name must not be folded.
    return made


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of numbers are set to the right. A cell may be `Styled`."""
    from rich.table import Table
    from rich.text import Text

    listed = list(rows)
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, heading in enumerate(headings):
        numeric = all(isinstance(row[index], int | float) for row in listed)
        table.add_column(Text(printable(heading)), justify="right" if numeric else "left", overflow="fold")
    for row in listed:
        cells = [cell if isinstance(cell, Styled) else Styled(_shown(cell), "") for cell in row]
        table.add_row(*(Text(printable(cell.text), cell.style) for cell in cells))
    out = console()
    with out.capture() as captured:
        out.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _shown(cell: object) -> str:
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else str(cell)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def age(seconds: float | None) -> str:
    if seconds is None:
        return ""
    size, unit = next(((s, u) for s, u in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= 2 * s), (1, "s"))
    return f"{max(seconds, 0) // size:.0f} {unit}"


@contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `update(done, total)`. A bar appears on a terminal, once the work has proved long."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.progress import MofNCompleteColumn, Progress

    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console(stderr=True), transient=True)
    task, started = bar.add_task(description, total=None), time.monotonic()

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if time.monotonic() - started > _QUIET_SECONDS:
            bar.start()

    try:
        yield update
    finally:
        bar.stop()


def masked(redactions: Mapping[str, int]) -> str:
    kinds = ", ".join(f"{number:,} {kind}" for kind, number in sorted(redactions.items()))
    return f"masked {kinds}" if kinds else "nothing to mask"
