"""The `evalsinks` command. Each command is a module with a Typer `app`, loaded only when it is needed."""

import importlib
import sys
from typing import Annotated

import typer

from evalsinks import RedactionError, ReportError, RunInUseError, SettingsError, SinkError
from evalsinks_service.cli import output

COMMANDS = {
    "send": "send",
    "ls": "ls",
    "show": "show",
    "compare": "compare",
    "validate": "validate",
    "redact": "redact",
    "check": "check",
    "runs": "runs",
    "outbox": "outbox",
    "serve": "serve",
    "worker": "serve",
    "report": "report",
}


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"evalsinks {version('evalsinks')}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Send eval results once; they reach files, S3 and OpenTelemetry, redacted and durable.

    Exit status: 0 done; 1 a quality gate failed; 2 bad input or usage; 3 accepted, but not every sink has it.
    """


def build_app(command: str | None = None) -> typer.Typer:
    # Typer's own tracebacks can print local variables.
    app = typer.Typer(callback=_root, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for module in [COMMANDS[command]] if command in COMMANDS else dict.fromkeys(COMMANDS.values()):
        app.add_typer(importlib.import_module(f"{__name__}.{module}").app)
    return app


def main() -> None:
    output.prepare_streams()
    try:
        build_app(next(iter(sys.argv[1:]), None))(prog_name="evalsinks")
    except (ReportError, SettingsError, RedactionError, RunInUseError, SinkError, OSError) as error:
        output.complain(output.explain(error))
        sys.exit(output.BAD_INPUT)
    except Exception as error:
        import traceback

        # The exception's text could quote the input, so only its type and frames are shown.
        traceback.print_tb(error.__traceback__)
        output.complain(f"stopped by an unexpected {type(error).__name__}, which is a fault in evalsinks")
        sys.exit(output.OWN_FAULT)
