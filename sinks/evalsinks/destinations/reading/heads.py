"""A stored report's own fields, read without building its samples."""

from typing import Literal

import msgspec

from evalsinks.report import codec
from evalsinks.report.model import Report, Summary


class Head(msgspec.Struct, frozen=True, gc=False):
    suite: str
    target: str
    started_at: str
    ended_at: str
    summary: Summary


class _Envelope(msgspec.Struct, gc=False):
    version: Literal["report/v1"]
    report: Head


_decode = msgspec.json.Decoder(_Envelope).decode


def read_head(body: bytes) -> Head | Report:
    try:
        return _decode(body).report
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    return codec.decode(body)  # It reads the rarer spellings, and says what is wrong with the rest.
