"""A run's samples so far, from its batches."""

from collections.abc import Iterable, Sequence

from evalsinks.redaction.key import KEY_VARIABLE
from evalsinks.redaction.scrubbing import fingerprints
from evalsinks.report import model, rules, times
from evalsinks.report.errors import ReportError
from evalsinks.report.model import Report, Sample
from evalsinks.report.runs import Batch, RunHead, RunManifest, precedence


def report_so_far(id: str, manifest: RunManifest | None, batches: Sequence[Batch]) -> Report:
    """Of several results for one scenario and trial, the same one counts as will in the run's report."""
    if manifest:
        batches = [batch for batch in batches if _belongs(batch, manifest)]
    heads: list[RunManifest | RunHead] = [manifest] if manifest else [batch.header.run for batch in batches]
    if len({(head.suite, head.target) for head in heads}) != 1:
        raise ReportError("the run's workers disagree on its suite or target")
    first = min(heads, key=lambda head: times.to_nanos(head.started_at) or 0)
    samples = _kept(batches)
    if len(fingerprints(sample.scenario_id for sample in samples)) > 1:
        raise ReportError(f"the run's workers masked ids under different keys; give them all the same {KEY_VARIABLE}")
    ended_at = manifest.ended_at if manifest else None
    return model.build(id, first.suite, first.target, first.started_at, ended_at, samples)


def _belongs(batch: Batch, manifest: RunManifest) -> bool:
    """An earlier run with the same id leaves its batches in the same folder."""
    head = batch.header.run
    if (head.suite, head.target) != (manifest.suite, manifest.target):
        return False
    start = times.to_nanos(manifest.started_at) or 0
    return head.started_at == manifest.started_at or max(batch.header.added_nanos(), default=0) >= start


def _kept(batches: Iterable[Batch]) -> list[Sample]:
    entries = sorted((entry for batch in batches for entry in batch.entries()), key=lambda each: precedence(*each[1:]))
    return list({rules.sample_key(sample): sample for sample, _, _ in reversed(entries)}.values())
