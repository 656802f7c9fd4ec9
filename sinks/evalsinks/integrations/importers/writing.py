"""Hand an import of any size to a router."""

from contextlib import suppress

from evalsinks.api.router import Router
from evalsinks.delivery.outcomes import Delivery
from evalsinks.integrations.importers.base import Imported
from evalsinks.integrations.mapping.names import UNKNOWN
from evalsinks.report.errors import TooLargeError

_SAMPLES_PER_ADD = 5000


async def write_imported(router: Router, imported: Imported) -> Delivery:
    """`write_report`, but a report past 64 MiB goes in parts, as a run."""
    report, status = imported
    with suppress(TooLargeError):
        return await router.write_report(report, status=status)
    async with router.run(
        report.id, suite=report.suite, target=report.target or UNKNOWN, started_at=report.started
    ) as run:
        for start in range(0, len(report.samples), _SAMPLES_PER_ADD):
            await run.add_many(report.samples[start : start + _SAMPLES_PER_ADD])
        run.end_as(status, report.ended)
    return run.delivery
