"""`evalsinks send`."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evalsinks import Delivery, FileSink, ReportError, Router
from evalsinks.delivery.threads import Threads
from evalsinks.integrations.importers import Imported
from evalsinks.integrations.importers.writing import write_imported
from evalsinks.report import keys
from evalsinks_service.cli import delivering, output
from evalsinks_service.cli.inputs import INPUT_ERRORS, File, Importing, Input, Reader
from evalsinks_service.cli.options import AsJson, Setup, To, Wait


class _Sent(NamedTuple):
    file: str
    id: str
    samples: int
    delivery: Delivery


@dataclass
class _Unread:
    count: int


def send(
    *paths: File,
    setup: Setup = Setup(),
    importing: Importing = Importing(),
    to: To = None,
    wait: Wait = None,
    as_json: AsJson = False,
) -> int:
    reader = Reader(paths, setup, importing)
    unread = _Unread(len(reader.inputs))
    try:
        sent = asyncio.run(_send_all(reader, setup, to, wait, unread))
    except KeyboardInterrupt:
        output.complain(f"interrupted with {unread.count:,} of {output.count(len(reader.inputs), 'file')} not accepted")
        raise
    receipts = [each.delivery.receipt for each in sent]
    delivered = all(receipt.ok for receipt in receipts)
    if as_json:
        reports = [
            {"file": each.file, "id": each.id, "samples": each.samples, **delivering.receipt_as_json(receipt)}
            for each, receipt in zip(sent, receipts, strict=True)
        ]
        output.print_json(
            {"ok": delivered and not reader.problems, "reports": reports, "errors": reader.problems_as_json()}
        )
    elif sent:
        what = sent[0].id if len(sent) == 1 else output.count(len(sent), "report")
        masked = sum((Counter(receipt.redactions) for receipt in receipts), Counter[str]())
        output.say(f"{what}: {output.count(sum(each.samples for each in sent), 'sample')}, {output.masked(masked)}")
        delivering.print_outcomes(receipts)
    return output.BAD_INPUT if reader.problems else 0 if delivered else output.NOT_DELIVERED


async def _send_all(
    reader: Reader, setup: Setup, to: Sequence[str] | None, wait: float | None, unread: _Unread
) -> list[_Sent]:
    sent: list[_Sent] = []
    files_by_id: dict[str, str] = {}
    thread = Threads(1)
    async with delivering.sending(setup, to, wait) as router:
        for done, source in enumerate(reader.inputs):
            unread.count = len(reader.inputs) - done
            for result in await thread.run(reader.read, source):
                try:
                    await thread.run(_refuse_to_overwrite, router, source, result)
                    sent.append(await _send_one(router, source, result))
                except INPUT_ERRORS as error:
                    reader.refuse(source.shown, error)
                    continue
                if (earlier := files_by_id.setdefault(result.report.id, source.shown)) != source.shown:
                    output.complain(f"{source.shown} has the same id as {earlier}, and replaces it if they differ")
        unread.count = 0
    return sent


def _refuse_to_overwrite(router: Router, source: Input, result: Imported) -> None:
    """The original would end up under `superseded/`, unredacted, in a folder that looks redacted."""
    for sink in router.sinks:
        destination = (sink.path / keys.report(result.report.id)).resolve() if isinstance(sink, FileSink) else None
        if (
            source.path.resolve() == destination
            and router.redactor.seal(result.report).body != source.path.read_bytes()
        ):
            raise ReportError("sending would overwrite this file with its redacted form; send to another folder")


async def _send_one(router: Router, source: Input, result: Imported) -> _Sent:
    delivery = await write_imported(router, result)
    if result.status != "completed":
        output.complain(f"{source.shown}: its run is {result.status}, so the report has only the samples that ended")
    return _Sent(source.shown, router.redactor.scrub(result.report.id), len(result.report.samples), delivery)
