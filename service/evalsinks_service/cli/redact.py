"""`evalsinks redact`."""

import json
import sys

from evalsinks_service.cli import output
from evalsinks_service.cli.inputs import INPUT_ERRORS, File, Importing, Reader
from evalsinks_service.cli.options import AsJson, Setup


def redact(*paths: File, setup: Setup = Setup(), importing: Importing = Importing(), as_json: AsJson = False) -> int:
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
        reader.print_json(previews)
    return output.BAD_INPUT if reader.problems else 0
