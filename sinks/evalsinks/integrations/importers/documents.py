"""Tell the JSON formats apart, in one pass and whatever the order of their keys."""

from typing import BinaryIO

from evalsinks.integrations.importers import inspect_log
from evalsinks.integrations.importers.base import Draft, Job, NotResultsError
from evalsinks.integrations.importers.jsonstream import JsonStream, Plan
from evalsinks.integrations.tables import as_text

_PLAN: Plan = {"samples": inspect_log.slim, "reductions": lambda _: None}


def read(stream: BinaryIO, job: Job) -> list[Draft] | None:
    """None means that the file is meant as report/v1."""
    with as_text(stream, job.options.encoding) as text:
        first = JsonStream(text).pruned(_PLAN)
        if isinstance(first, dict) and inspect_log.recognises(first):
            return inspect_log.read_document(first, job)
    raise NotResultsError("the file is JSON, but in none of the formats that evalsinks reads")
