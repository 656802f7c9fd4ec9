"""Sealing a live run's samples and writing them down: on disk, or in memory where the disk fails. Every call blocks."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from evalsinks import logs
from evalsinks.delivery.outbox.outbox import OutboxFullError
from evalsinks.delivery.runs.assembly import end_time
from evalsinks.delivery.runs.journal import Journal, Row, RunState
from evalsinks.delivery.storage.disk import STORAGE_ERRORS, why_not_durable
from evalsinks.redaction.redactor import Redactor, SealedSamples
from evalsinks.redaction.scrubbing import RedactionError, fingerprints
from evalsinks.redaction.stamps import STEP, next_stamp, observe
from evalsinks.report import codec, rules
from evalsinks.report.errors import ReportError, TooLargeError
from evalsinks.report.model import Sample
from evalsinks.report.runs import RunStatus

_MAX_SAMPLE_BYTES = codec.MAX_BYTES // 2
_SEVERAL = -1


class Written(NamedTuple):
    """What came of a group of calls to `add`: each call's error if it had one, and the new rows."""

    errors: Sequence[Exception | None]
    rows: Sequence[Row]
    redactions: Mapping[str, int]
    durable: bool


class RunLog:
    def __init__(self, redactor: Redactor, state: RunState, disk: Journal | None, *, durable_only: bool) -> None:
        self.state = state
        self._redactor, self._disk, self._durable_only = redactor, disk, durable_only
        self._memory: Journal | None = None
        self.last_id = disk.last_id if disk else 0
        self._last_added = disk.last_activity() if disk else 0
        self._checksums: defaultdict[int, dict[bytes, int]] = defaultdict(dict)
        """By trial and scenario, for `has` and to know a repeat."""
        self._recalled: dict[int, set[bytes]] = {}
        """Those from before the run was resumed. Whoever does one again wants the new result."""

    def recall_samples(self) -> None:
        """Before the first `write` or `has`, in case the run is being resumed."""
        self._remember(self._disk.rows_after(0) if self._disk else ())
        self._recalled = {trial: set(scenarios) for trial, scenarios in self._checksums.items()}

    def _remember(self, rows: Iterable[Row]) -> None:
        for row in rows:
            known = self._checksums[row.trial]
            known[row.scenario] = _SEVERAL if row.scenario in known else row.checksum
            if recalled := self._recalled.get(row.trial):
                recalled.discard(row.scenario)

    def _journals(self) -> list[Journal]:
        return [journal for journal in (self._disk, self._memory) if journal]

    def write(self, calls: Sequence[Sequence[Sample]], *, replacing: bool = False) -> Written:
        """A call with an invalid sample adds nothing, and does not affect the other calls."""
        results = [self._try_to_seal([sample for call in calls for sample in call])]  # Far quicker all together.
        if isinstance(results[0], Exception) and len(calls) > 1:
            results = list(map(self._try_to_seal, calls))
        sealed = [result for result in results if not isinstance(result, Exception)]
        errors = [result if isinstance(result, Exception) else None for result in results]
        errors += [None] * (len(calls) - len(errors))
        rows = self._new_rows(sealed, replacing=replacing)
        durable = not rows or self._store(rows)
        self._remember(rows)
        return Written(errors, rows, sum((Counter(each.redactions) for each in sealed), Counter()), durable)

    def _try_to_seal(self, samples: Sequence[Sample]) -> SealedSamples | Exception:
        try:
            return self._seal(samples)
        except (ReportError, RedactionError) as error:
            return error

    def _seal(self, samples: Sequence[Sample]) -> SealedSamples:
        sealed = self._redactor.seal_samples(samples)
        if max(map(len, sealed.lines), default=0) > _MAX_SAMPLE_BYTES:
            raise TooLargeError(f"a sample must be at most {_MAX_SAMPLE_BYTES >> 20} MiB", "samples")
        evaluators = rules.revisions_of(sealed.samples, self.state.evaluators)
        if len(evaluators) > len(self.state.evaluators):
            self.state = replace(self.state, evaluators=evaluators)
        if sealed.redactions and not self.state.masked_with:
            own = self._redactor.scrubber.fingerprint
            ids = [*evaluators, *evaluators.values(), *(sample.scenario_id for sample in sealed.samples)]
            if own in fingerprints(ids):
                self.state = replace(self.state, masked_with=own)
        return sealed

    def _new_rows(self, sealed: Sequence[SealedSamples], *, replacing: bool) -> list[Row]:
        added, rows = next_stamp(), dict[tuple[bytes, int, int], Row]()
        for each in sealed:
            for sample, line in zip(each.samples, each.lines, strict=True):
                row = Row.of(self.last_id + 1, sample, added, replacing, line)
                if row.scenario in self._recalled.get(row.trial, ()):
                    row = row._replace(replaces=True)
                result = (row.scenario, row.trial, row.checksum)
                if self._checksums[row.trial].get(row.scenario) != row.checksum and result not in rows:
                    rows[result], self.last_id, self._last_added = row, row.id, added
        return list(rows.values())

    def _store(self, rows: list[Row]) -> bool:
        """Returns whether they are durable."""
        failure: Exception | None = None
        if self._disk:
            try:
                self._disk.save(self.state, rows)
                return True
            except STORAGE_ERRORS as error:
                failure = error
        if self._durable_only:
            raise OutboxFullError("the state folder is full or cannot be written")
        if self._memory is None:
            self._memory = Journal.in_memory()
            if failure:
                warn_not_durable(failure)
        self._memory.save(self.state, rows)
        return False

    def update(self, **changes: object) -> None:
        """Change the state, on disk too if that is possible. If not, recovery repeats some work."""
        self.state = replace(self.state, **changes)
        try:
            if self._disk:
                self._disk.save(self.state)
        except STORAGE_ERRORS:
            pass

    def end(self, status: RunStatus, ended_nanos: int | None = None, report_stamp: int | None = None) -> None:
        """The result is stamped as of the last sample, so it cannot replace one that was assembled since."""
        stamp = max(self._last_added, self.state.stamp) + STEP
        observe(stamp)
        self._checksums.clear()  # Assembling the report is what takes most memory.
        self._recalled.clear()
        ended_at = end_time(self.state, ended_nanos or stamp)
        self.update(status=status, stamp=stamp, report_stamp=report_stamp, ended_at=ended_at)

    def has(self, scenario_id: str, trial_index: int) -> bool:
        """Unlike the other calls, this does not block, and may be made from any thread."""
        [sealed] = self._redactor.seal_samples([Sample(scenario_id=scenario_id, trial_index=trial_index)]).samples
        return sealed.scenario_id.encode() in self._checksums.get(sealed.trial_index, ())

    def unbatched_rows(self) -> Iterator[Row]:
        return self._disk.rows_after(self.state.batched) if self._disk else iter(())

    def rows_in_order(self) -> Iterator[Row]:
        ordered = [journal.rows_in_order() for journal in self._journals()]
        return ordered[0] if len(ordered) == 1 else heapq.merge(*ordered, key=attrgetter("scenario", "trial"))

    def close(self, *, published: bool) -> None:
        """Once published, only a run that may be resumed is kept. Anything else is left for recovery."""
        resumable = self.state.is_owner and self.state.status != "completed"
        for journal in self._journals():
            journal.close(remove=published and not resumable, ended=published and resumable)


def warn_not_durable(error: Exception) -> None:
    logs.warn("a run's samples are not durable, and are kept and delivered from memory", reason=why_not_durable(error))
