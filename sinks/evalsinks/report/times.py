"""RFC 3339 times with nanoseconds, which `datetime` cannot hold."""

import re
from datetime import UTC, datetime, timedelta

from evalsinks.report.errors import ReportError

UNSET = "0001-01-01T00:00:00Z"

_FORM = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9})\d*)?(Z|[+-]\d\d:[0-5]\d)", re.ASCII)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECOND = timedelta(seconds=1)
_UNSET_NANOS = (datetime(1, 1, 1, tzinfo=UTC) - _EPOCH) // _SECOND * 10**9


def parse(text: str, path: str = "") -> tuple[str, int | None]:
    """The canonical spelling, and nanoseconds since 1970, or None for the unset time."""
    if match := _FORM.fullmatch(text):
        clock, fraction, zone = match.groups("")
        if (seconds := _seconds(clock + zone)) is not None:
            nanos = seconds * 10**9 + int(fraction.ljust(9, "0"))
            canonical = clock + f".{fraction}".rstrip("0").rstrip(".") + ("Z" if zone[1:] == "00:00" else zone)
            return canonical, None if nanos == _UNSET_NANOS else nanos
    raise ReportError("must be an RFC 3339 time with a zone, such as 2026-03-01T10:00:00Z", path)


def _seconds(text: str) -> int | None:
    if text[11:13] == "24":  # Newer Pythons read this as the next midnight.
        return None
    try:
        return (datetime.fromisoformat(text) - _EPOCH) // _SECOND
    except ValueError:
        return None


def to_nanos(text: str) -> int | None:
    return parse(text)[1]


def from_nanos(nanos: int) -> str:
    seconds, fraction = divmod(nanos, 10**9)
    return parse(f"{(_EPOCH + seconds * _SECOND).isoformat()[:19]}.{fraction:09d}Z")[0]


def as_text(moment: datetime | str | None) -> str:
    if isinstance(moment, str | None):
        return UNSET if moment is None else moment
    if not isinstance(moment, datetime):
        raise ReportError("a time must be a datetime or RFC 3339 text")
    offset = moment.utcoffset()
    if offset is None or offset % timedelta(minutes=1):  # RFC 3339 needs an offset, in whole minutes.
        moment = moment.astimezone(UTC)
    return moment.isoformat()


def as_datetime(text: str) -> datetime | None:
    return None if to_nanos(text) is None else datetime.fromisoformat(text)
