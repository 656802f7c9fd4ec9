"""`evalsinks check`."""

import asyncio
from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number as Range
from msgspec.structs import replace

from evalsinks.api.hosting import Attempt, GuardedSink, guarded_sinks
from evalsinks.runtime.tasks import gather
from evalsinks_service.cli import output
from evalsinks_service.cli.options import AsJson, Setup, To
from evalsinks_service.cli.tables import print_table


def check(
    *urls: Annotated[str, Parameter("URL", help="The same as --to.")],
    setup: Setup = Setup(),
    to: To = None,
    wait: Annotated[
        float,
        Parameter(validator=Range(gte=0.01), metavar="SECONDS", help="How long a sink may take. The default is 10."),
    ] = 10,
    as_json: AsJson = False,
) -> int:
    sinks = setup.settings.sinks([*(urls or ()), *(to or ())])
    limits = replace(setup.settings.delivery, attempt_timeout=wait)
    guards = guarded_sinks(sinks, limits, setup.redactor, setup.state_folder)
    results = dict(zip((guarded.name for guarded in guards), asyncio.run(_check_all(guards)), strict=True))
    ok = not any(result.failure for result in results.values())
    if as_json:
        described = {name: {"ok": not r.failure, "error": r.failure, "notes": r.notes} for name, r in results.items()}
        output.print_json({"ok": ok, "sinks": described})
    else:
        print_table(["Sink", "Result", "Details"], [_row(name, result) for name, result in results.items()])
    return 0 if ok else output.NOT_DELIVERED


async def _check_all(guards: Sequence[GuardedSink]) -> list[Attempt]:
    try:
        return await gather(guarded.check() for guarded in guards)
    finally:
        await gather(guarded.close() for guarded in guards)


def _row(name: str, result: Attempt) -> tuple[object, ...]:
    if result.failure:
        return name, output.Styled(result.failure.kind, "red"), result.failure.hint
    return name, output.Styled("ok", "green"), " ".join(result.notes)
