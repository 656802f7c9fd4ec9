"""`evalsinks validate`."""

from evalsinks.report import keys
from evalsinks_service.cli import output
from evalsinks_service.cli.inputs import INPUT_ERRORS, File, Importing, Reader
from evalsinks_service.cli.options import AsJson, Setup


def validate(*paths: File, setup: Setup = Setup(), importing: Importing = Importing(), as_json: AsJson = False) -> int:
    reader = Reader(paths, setup, importing)
    valid = []
    with output.progress("Checking") as update:
        for done, source in enumerate(reader.inputs):
            update(done, len(reader.inputs))
            for report, _ in reader.read(source):
                try:
                    keys.checked_id(report.id)
                    valid.append((source.shown, setup.redactor.scrub(report.id), len(report.samples)))
                except INPUT_ERRORS as error:
                    reader.refuse(source.shown, error)
    if as_json:
        reports = [dict(zip(("file", "id", "samples"), row, strict=True)) for row in valid]
        output.print_json({"ok": not reader.problems, "reports": reports, "errors": reader.problems_as_json()})
    elif valid:
        output.print_table(["File", "Report", "Samples", "Result"], [(*row, "valid") for row in valid])
    return output.BAD_INPUT if reader.problems else 0
