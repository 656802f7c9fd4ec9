"""Durations as text, for the command line and the pages."""


def age(seconds: float | None) -> str:
    if seconds is None:
        return ""
    size, unit = next(((s, u) for s, u in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= 2 * s), (1, "s"))
    return f"{max(seconds, 0) // size:.0f} {unit}"
