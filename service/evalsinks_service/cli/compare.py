"""`evalsinks compare`."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import evalsinks
from evalsinks import Gate, ReportError
from evalsinks.report.gate import CONDITIONS
from evalsinks_service.cli import compare_json, compare_view, document, output, sources
from evalsinks_service.cli.inputs import Importing
from evalsinks_service.cli.options import AsJson, Setup
from evalsinks_service.cli.sources import From, Limit, Loaded, Sources

_OTHER_SPELLINGS = dict.fromkeys(("worse", "regressions", "regressed"), "regression")


@Parameter("*", group="The gate")
@dataclass(frozen=True)
class Gating:
    fail_on: Annotated[
        list[str] | None,
        Parameter(
            help="Exit with 1 on a regression, or on any case that is "
            f"{', '.join(CONDITIONS[1:-1])} or {CONDITIONS[-1]}. "
            "`significant` fails when a pass rate's paired interval is wholly below zero. "
            "Repeat it for more. What cannot be judged fails too.",
            metavar="WHAT",
        ),
    ] = None
    max_drop: Annotated[
        list[str] | None, Parameter(help="How far a score's mean may fall, as in f1=0.01.", metavar="NAME=N")
    ] = None
    max_rise: Annotated[
        list[str] | None, Parameter(help="How far a score's mean may rise, as in latency=0.2.", metavar="NAME=N")
    ] = None
    allow_partial: Annotated[bool, Parameter(help="Accept missing cases and uncompleted runs.")] = False
    allow_incompatible: Annotated[bool, Parameter(help="Leave out evaluators whose revision changed.")] = False

    def gate(self, scrub: Callable[[str], str]) -> Gate | None:
        """A threshold alone makes a gate too, or it would be ignored in silence."""
        if not (self.fail_on or self.max_drop or self.max_rise):
            return None
        words = [word.strip().lower() for text in self.fail_on or ["regression"] for word in text.split(",")]
        return Gate(
            fail_on=[_OTHER_SPELLINGS.get(word, word) for word in words],
            max_drop=_thresholds(self.max_drop or (), scrub),
            max_rise=_thresholds(self.max_rise or (), scrub),
            allow_partial=self.allow_partial,
            allow_incompatible=self.allow_incompatible,
        )


def _thresholds(texts: Sequence[str], scrub: Callable[[str], str]) -> dict[str, float]:
    found = {}
    for name, _, number in (text.rpartition("=") for text in texts):
        try:
            bound = float(number)
        except ValueError:
            bound = math.nan
        if not 0 <= bound < math.inf:
            raise ReportError("a threshold is a number that is not negative, alone or after a name, as in f1=0.01")
        found[scrub(name.strip())] = bound
    return found


def compare(
    baseline: Annotated[str, Parameter("BASELINE", help=sources.HELP)],
    candidate: Annotated[str, Parameter("CANDIDATE", help="The same.")],
    /,
    *,
    setup: Setup = Setup(),
    gating: Gating = Gating(),
    importing: Importing = Importing(),
    store: From = None,
    baseline_target: Annotated[
        str | None, Parameter(metavar="NAME", help="Its target, in a file with several.")
    ] = None,
    candidate_target: Annotated[str | None, Parameter(metavar="NAME", help="The same for the candidate.")] = None,
    limit: Limit = 20,
    as_markdown: Annotated[bool, Parameter("--markdown", help="Print Markdown, for a pull request.")] = False,
    markdown_file: Annotated[
        Path | None, Parameter(metavar="FILE", help="Also append Markdown to this file, such as $GITHUB_STEP_SUMMARY.")
    ] = None,
    as_json: AsJson = False,
) -> int:
    if as_json and as_markdown:
        raise ReportError("choose --json or --markdown; to get both, use --markdown-file")
    scrub = setup.redactor.scrub
    gate, reader = gating.gate(scrub), Sources(setup, importing.options(setup), store)
    old = reader.load(baseline)
    new = old if candidate == baseline else reader.load(candidate)
    sides = _chosen(old, "baseline", baseline_target, scrub), _chosen(new, "candidate", candidate_target, scrub)
    comparison = evalsinks.compare(*sides, redactor=setup.redactor)
    verdict = gate.judge(comparison) if gate else None

    named = zip(sides, (baseline, candidate), strict=True)
    labels = [side.report.id if side.entry or name == "-" else scrub(name) for side, name in named]
    sections = compare_view.sections(comparison, labels, limit) if markdown_file or not as_json else []
    as_text = document.markdown([compare_view.verdict(verdict), *sections])
    if as_json:
        output.print_json(compare_json.as_json(comparison, verdict))
    elif as_markdown:
        print(as_text)
    else:
        document.print_text([*sections, compare_view.verdict(verdict)])  # A log is read from its end.
    if markdown_file:
        _append(markdown_file, as_text, setup)
    return 0 if verdict is None or verdict.ok else output.GATE_FAILED


def _append(path: Path, text: str, setup: Setup) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(f"{text}\n\n")
    except OSError as error:
        raise ReportError(f"{setup.shown(path)}: {output.explain(error)}") from None


def _chosen(found: Sequence[Loaded], side: str, wanted: str | None, scrub: Callable[[str], str]) -> Loaded:
    numbered = dict(enumerate(found, 1))
    matches = [each for each in found if wanted is None or each.report.target == scrub(wanted)]
    matches = matches or [each for number, each in numbered.items() if wanted == str(number)]
    if len(matches) == 1:
        return matches[0]
    output.complain(f"choose one of the {side}'s targets with --{side}-target, by name or number:")
    for number, each in numbered.items():
        print(f"{number:4}  {output.printable(each.report.target)}", file=sys.stderr)
    raise output.Refused
