"""`evalsinks serve` and `evalsinks worker`."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from evalsinks import SettingsError
from evalsinks_service.cli.options import Setup, To, grouped

if TYPE_CHECKING:
    from evalsinks_service.running import Plan

app = typer.Typer()

_NEEDED = ["starlette", "uvicorn", "uvloop", "httptools", "nats", "prometheus_client", "jinja2"]

Host = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Where to listen. The default is 127.0.0.1.")]
QueueUrl = Annotated[
    str | None,
    typer.Option(
        envvar="EVALSINKS_QUEUE",
        metavar="URL",
        help="NATS JetStream, as nats://host:4222, with commas between several.",
    ),
]


def _plan(setup: Setup, to: Sequence[str] | None, queue: str | None, host: str | None, port: int | None) -> "Plan":
    if not all(map(find_spec, _NEEDED)):
        raise SettingsError('the service needs its extra; in a checkout, run: pip install ".[service]"')
    from evalsinks_service.running import Plan

    given = setup.settings.service
    service = replace(given, host=host or given.host, port=given.port if port is None else port)
    service = replace(service, queue=replace(given.queue, url=queue or given.queue.url))
    settings = replace(setup.settings, service=service)
    return Plan(settings, settings.sinks(to or ()), setup.state_folder, setup.redactor)


@app.command()
@grouped
def serve(
    setup: Setup,
    to: To = None,
    queue: QueueUrl = None,
    host: Host = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, metavar="N", help="The default is 8080.")] = None,
) -> None:
    """Take results over HTTP from workers in any language, and deliver them, or with --queue publish them."""
    plan = _plan(setup, to, queue, host, port)
    from evalsinks_service import running

    running.serve(plan)


@app.command()
@grouped
def worker(
    setup: Setup,
    to: To = None,
    queue: QueueUrl = None,
    host: Host = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Serve health checks and metrics on this port.")
    ] = None,
) -> None:
    """Deliver what `serve --queue` has published. Run any number, with the same names for the sinks."""
    plan = _plan(setup, to, queue, host, port)
    from evalsinks_service import running

    running.work(plan, listens=port is not None)
