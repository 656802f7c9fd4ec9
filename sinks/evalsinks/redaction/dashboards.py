"""Sealing a dashboard. It is scrubbed as data, before markup and escaping can hide a match."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from evalsinks.redaction.payload import Payload, _mint
from evalsinks.redaction.redactor import MASKED_ID, Redactor
from evalsinks.redaction.stamps import next_stamp
from evalsinks.report import keys
from evalsinks.report.errors import ReportError

_SEQUENCES = (list, tuple)


def seal_dashboard(redactor: Redactor, id: str, document: object, render: Callable[[Any], bytes]) -> Payload:
    """`document` is in JSON's types, and `render` adds only the fixed parts of the page."""
    if redactor.scrub(id) != id:
        raise ReportError(MASKED_ID, "id")
    clean, redactions = scrubbed(redactor, document)
    return _mint("dashboard", keys.dashboard(id), render(clean), next_stamp(), redactions=redactions)


def scrubbed(redactor: Redactor, document: object) -> tuple[Any, Mapping[str, int]]:
    """The document with every string and key scrubbed, and the matches by kind."""
    changes = redactor.scrubber.changes(_strings(document))
    redactions: Counter[str] = Counter()

    def rewritten(value: Any) -> Any:
        if isinstance(value, dict):
            return {rewritten(key): rewritten(item) for key, item in value.items()}
        if isinstance(value, _SEQUENCES):
            return list(map(rewritten, value))
        if isinstance(value, str) and value in changes:
            redactions.update(changes[value].kinds)
            return changes[value].text
        return value

    return rewritten(document) if changes else document, redactions


def _strings(document: object) -> set[str]:
    found, pending = set(), [document]
    for value in pending:
        if isinstance(value, str):
            found.add(value)
        elif isinstance(value, _SEQUENCES):
            pending += value
        elif isinstance(value, dict):
            pending += value
            pending += value.values()
    return found
