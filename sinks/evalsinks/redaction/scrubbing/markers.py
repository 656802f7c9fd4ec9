"""The markers that stand in for matches."""

import re
from collections.abc import Iterable

MARKER = re.compile(r"\[[a-z][a-z0-9_]{0,31}\.([a-z2-7]{4})\.[a-z2-7]{13}\]")


def fingerprints(texts: Iterable[str]) -> set[str]:
    """The key fingerprints of all markers in the texts."""
    return set(MARKER.findall("\n".join(texts)))
