"""Measurement values, spelled as report/v1 spells them."""

import math
from decimal import Context, Decimal

from evalsinks.report.errors import ReportError

EXACT_INTEGERS = 2**53
NOT_FINITE = "must be a finite number"
_EXACT = Context(prec=17)  # The application may have lowered the thread's own precision.


class Respelled(float):
    """A value that msgspec would spell differently. Being a subclass sends it through the encoder's hook."""

    def spelling(self) -> bytes:
        shortest = Decimal(repr(float(self))).normalize(_EXACT)
        return format(shortest, "f" if not self or 1e-6 <= abs(self) < 1e21 else "e").encode()


def canonical(value: float) -> float:
    """The equal value whose encoded form is canonical."""
    try:
        value = float(value)
    except OverflowError:
        value = math.inf
    if not math.isfinite(value):
        raise ReportError(NOT_FINITE, "value")
    if value.is_integer() and abs(value) <= EXACT_INTEGERS and (value or math.copysign(1, value) > 0):
        return int(value)
    return Respelled(value)
