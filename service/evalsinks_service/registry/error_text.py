"""Rewriting error messages for the API and the pages, since the library's messages name command-line flags."""

import re

from msgspec.structs import replace

from evalsinks_service.registry.protocol import JobResult

_PHRASES = {
    r"Map one with --column '(.+?)=NAME'": r"In the column mapping, set \1 to the data's name for it",
    r"Map one with --column '(.+?)=(.+?)'": r"In the column mapping, set \1 to \2",
    r"choose with --column (.+?)=NAME": r"choose one for \1 in the column mapping",
    r"add --column (\w+)=(\w+)": r"set \1 to \2 in the column mapping",
    r"; give it with --param \S+": "",
    r"(use|add) --challenger": "give a challenger",
    r" with --encoding|, as in --encoding \w+": ", such as cp1252, in the reading options",
    r"say which with --decimal \. or --decimal ,": "name the decimal mark in the reading options",
    r"--show-content puts": "`evalsinks report run --show-content` puts",
}


def without_flags(message: str) -> str:
    for pattern, phrase in _PHRASES.items():
        message = re.sub(pattern, phrase, message)
    return message


def reworded(answer: JobResult) -> JobResult:
    """The answer with its errors and notices `without_flags`. Its numbers and document are changed in place."""
    if answer.document:
        for holder in (answer.numbers, answer.document):
            holder["notices"] = list(map(without_flags, holder["notices"]))
        for report in answer.numbers["reports"]:
            report["errors"] = list(map(without_flags, report["errors"]))
        for block in (block for section in answer.document["sections"] for block in section["blocks"]):
            if block["kind"] == "failure":
                block["message"] = without_flags(block["message"])
    return replace(answer, error=without_flags(answer.error))
