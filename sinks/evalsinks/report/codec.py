"""report/v1: strict decoding, and canonical bytes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import msgspec

from evalsinks.report import model, rules, strings
from evalsinks.report.errors import ReportError, TooLargeError
from evalsinks.report.model import Report, Sample
from evalsinks.report.numbers import Respelled
from evalsinks.report.parsing import Parser
from evalsinks.report.record import Record

MAX_BYTES = 64 << 20
VERSION: Literal["report/v1"] = "report/v1"

_DECODED_TOGETHER = 4096  # msgspec holds the GIL for a whole call.
_ESCAPES = [(char.encode(), b"\\u%04x" % ord(char)) for char in "<>&\u2028\u2029"]


class Envelope(Record, frozen=True, kw_only=True):
    version: Literal["report/v1"]
    report: Report


def _respell(value: Respelled) -> msgspec.Raw:
    return msgspec.Raw(value.spelling())


_encoder = msgspec.json.Encoder(enc_hook=_respell)
_envelopes = Parser(Envelope, version=VERSION, null_is_zero=True)  # The format says so.
_samples = Parser(tuple[Sample, ...], "samples")


def decode(data: bytes) -> Report:
    """Read a report/v1 document. Any other bytes raise `ReportError`."""
    data = data.encode(errors="surrogatepass") if isinstance(data, str) else bytes(data)
    check_size(len(data))
    try:
        report = _envelopes.read(data).report
    except ReportError as error:
        error.path = error.path.removeprefix("report.")
        raise
    if _may_have_wide_characters(data):
        strings.check_lengths([report])
    rules.canonicalize_samples(report.samples)
    return model.canonicalize_report(report)


def encode(report: Report) -> bytes:
    """The report's canonical bytes, not scrubbed. An invalid report raises `ReportError`."""
    data = _escaped(_encoder.encode({"version": VERSION, "report": canonical(report)}))
    check_size(len(data))
    return data


def canonical(report: Report) -> Report:
    if not isinstance(report, Report):
        raise TypeError(f"expected a Report, not {type(report).__name__}")
    return report if report._canonical else model.checked_report(report)


def decode_samples(lines: Sequence[bytes]) -> tuple[Sample, ...]:
    """Read wire samples, one for each line."""
    if len(lines) > _DECODED_TOGETHER:
        with suppress(ReportError):  # Decoding them all at once, below, gives the error the right index.
            slices = (lines[start : start + _DECODED_TOGETHER] for start in range(0, len(lines), _DECODED_TOGETHER))
            return tuple(sample for some in slices for sample in decode_samples(some))
    data = b"[%b]" % b",".join(lines)
    samples = _samples.read(data)
    if len(samples) != len(lines):
        raise ReportError("each line must hold one sample", "samples")
    if _may_have_wide_characters(data):
        strings.check_lengths(samples, "samples")
    rules.canonicalize_samples(samples)
    return samples


def encode_samples(samples: Sequence[Sample]) -> list[bytes]:
    """One canonical line for each sample, which must have passed the rules."""
    return _escaped(_encoder.encode_lines(samples)).split(b"\n")[:-1]


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise TooLargeError(f"the document is larger than report/v1's limit of {MAX_BYTES >> 20} MiB")


def _may_have_wide_characters(data: bytes) -> bool:
    return not data.isascii() or b"\\" in data


def _escaped(data: bytes) -> bytes:
    for character, escape in _ESCAPES:
        if character[0] in data and character[-1] in data:  # One byte is found far faster than a sequence.
            data = data.replace(character, escape)
    return data
