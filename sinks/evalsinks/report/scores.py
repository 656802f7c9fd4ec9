"""Scores that have no verdict.

report/v1 allows no measurement on an `unverified` assessment, so such a score is kept as diagnostic evidence.
"""

import math
import re
from collections.abc import Sequence
from typing import cast, get_args

from msgspec.structs import replace

from evalsinks.report.evidence import Diagnostic, Evidence
from evalsinks.report.record import Unit
from evalsinks.report.samples import Assessment, Measurement

SCORE_CODE = "evalsinks.score"
NOT_FINITE_CODE = "evalsinks.not_finite"
_SCORE_TEXT = re.compile(rf"-?\d+(\.\d+)?(e[+-]?\d+)? ({'|'.join(get_args(Unit))})", re.ASCII)


def as_evidence(measurement: Measurement) -> Evidence:
    """Evidence whose id is the score's name and whose message is its value and unit, as in `0.93 ratio`."""
    code = SCORE_CODE if math.isfinite(measurement.value) else NOT_FINITE_CODE
    message = f"{float(measurement.value)!r} {measurement.unit}"
    return Evidence(id=measurement.name, diagnostic=Diagnostic(code=code, message=message))


def scores(assessment: Assessment) -> Sequence[Measurement]:
    """An assessment's measurements, and the scores that it keeps as evidence."""
    if assessment.status in ("pass", "fail"):
        return assessment.measurements
    return [score for entry in assessment.evidence if (score := _from_evidence(entry))]


def is_score_text(message: str) -> bool:
    return _SCORE_TEXT.fullmatch(message) is not None


def _from_evidence(entry: Evidence) -> Measurement | None:
    if entry.diagnostic is None or entry.diagnostic.code != SCORE_CODE or not is_score_text(entry.diagnostic.message):
        return None
    number, unit = entry.diagnostic.message.split()
    value = float(number)
    return Measurement(name=entry.id, value=value, unit=cast(Unit, unit)) if math.isfinite(value) else None


def without_verdict(assessment: Assessment) -> Assessment:
    """The assessment as `unverified`, with its measurements kept as evidence."""
    taken = {entry.id for entry in assessment.evidence}
    kept = [as_evidence(measurement) for measurement in assessment.measurements]
    kept = [replace(entry, id=f"{entry.id} (score)") if entry.id in taken else entry for entry in kept]
    status = "unverified" if assessment.status in ("pass", "fail") else assessment.status
    return replace(assessment, status=status, measurements=(), evidence=(*assessment.evidence, *kept))
