"""`evalsinks redact`."""

import json
import sys

import typer

from evalsinks_service.cli import output
from evalsinks_service.cli.inputs import INPUT_ERRORS, Importing, Paths, Reader
from evalsinks_service.cli.options import AsJson, Setup, grouped

app = typer.Typer()


@app.command()
@grouped
def redact(paths: Paths, setup: Setup, importing: Importing, as_json: AsJson = False) -> None:
    """Print exactly the bytes that `send` would store, a line for each report. Nothing is sent."""
    reader = Reader(paths, setup, importing)
    previews = []
    separator = b""
    for source in reader.inputs:
        for report, _ in reader.read(source):
            try:
                payload = setup.redactor.seal(report)
            except INPUT_ERRORS as error:
                reader.refuse(source.shown, error)
                continue
            if as_json:
                described = {"file": source.shown, "key": payload.key, "redactions": dict(payload.redactions)}
                previews.append({**described, "document": json.loads(payload.body)})
                continue
            if sys.stdout.isatty():
                output.say(payload.body.decode())
            else:
                sys.stdout.buffer.write(separator + payload.body)
                sys.stdout.buffer.flush()
                separator = b"\n"
            output.complain(f"{source.shown} would be stored as {payload.key}; {output.masked(payload.redactions)}")
    if as_json:
        output.print_json({"ok": not reader.problems, "reports": previews, "errors": reader.problems_as_json()})
    raise typer.Exit(output.BAD_INPUT if reader.problems else 0)
