"""Tell the JSON formats apart, in one pass and whatever the order of their keys."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

from evalsinks.integrations.importers import inspect_log, lm_eval, promptfoo, pydantic_report, score_table
from evalsinks.integrations.importers.base import Draft, Job, NotResultsError
from evalsinks.integrations.importers.jsonstream import JsonStream, Plan
from evalsinks.integrations.tables import as_text
from evalsinks.report.errors import ReportError

# The arrays that make these files large. Each element shrinks to its listed fields as it is read.
_PLAN: Plan = {
    **inspect_log.PLAN,
    ("results",): promptfoo.slim,
    ("results", "results"): promptfoo.slim,
    ("results", "table", "body"): lambda _: None,
    ("cases",): pydantic_report.slim,
    ("failures",): pydantic_report.slim,
}
_NO_FORMAT = "the file is JSON, but in none of the formats that evalsinks reads"


def read(stream: BinaryIO, job: Job) -> list[Draft] | None:
    """None means that the file is meant as report/v1."""
    with as_text(stream, job.options.encoding) as text:
        json = JsonStream(text)
        if json.peek() == "[":
            drafts = _read_rows(json.items(), job)
        else:
            line, first = json.line, json.pruned(_PLAN)
            if not isinstance(first, dict):
                raise NotResultsError(_NO_FORMAT)
            version = str(first.get("version"))
            if version.startswith("report/") or isinstance(first.get("report"), dict):
                return None
            if version in ("run/v1", "samples/v1"):
                raise NotResultsError("the file is one piece of a stored run; read the run from its folder or bucket")
            formats = (inspect_log, promptfoo, lm_eval, pydantic_report)
            if known := next((each for each in formats if each.recognises(first)), None):
                drafts = known.read_document(first, job)
            else:
                drafts = _read_rows(chain([(line, first)], json.values()), job)
        if json.peek():
            raise ReportError(f"the file has more after its JSON document, at line {json.line:,}")
        return drafts


def _read_rows(rows: Iterator[tuple[int, Any]], job: Job) -> list[Draft]:
    line, first = next(rows, (0, None))
    if not isinstance(first, dict):
        raise NotResultsError(_NO_FORMAT)
    objects = _objects(chain([(line, first)], rows))
    if promptfoo.is_row(first):
        return promptfoo.read_rows([promptfoo.slim(row) for _, row in objects], job)
    if lm_eval.is_row(first):
        return lm_eval.read_rows(objects, job)
    return score_table.read_objects(first, objects, job)


def _objects(rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, row in rows:
        if not isinstance(row, dict):
            raise ReportError("each row must be a JSON object", f"line {line:,}")
        yield line, row
