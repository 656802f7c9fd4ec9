"""Options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, Unpack

from typer import Option

from evalsinks import Redactor, Router
from evalsinks.api.router import RouterOptions
from evalsinks.api.settings import named_file
from evalsinks.api.stored import StoredSinks
from evalsinks_service.settings import Settings

T = TypeVar("T")

To = Annotated[
    list[str] | None,
    Option(
        "--to",
        metavar="URL",
        help="A folder, s3://bucket/prefix or otlp+http://host:4318. Repeat it for more. "
        "The default is EVALSINKS_TO, or else ./reports.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Wait = Annotated[
    float | None,
    Option(
        min=0,
        metavar="SECONDS",
        help="Wait this long for the sinks, then leave the rest in the outbox. "
        "The default is to go on until no sink has made progress for 10 seconds.",
    ),
]


@dataclass(frozen=True)
class Setup:
    config: Annotated[Path | None, Option(metavar="FILE", help="A settings file, such as evalsinks.toml.")] = None
    state_dir: Annotated[
        Path | None, Option(metavar="FOLDER", help="Holds the outbox and the key. The default is EVALSINKS_STATE_DIR.")
    ] = None

    @functools.cached_property
    def settings(self) -> Settings:
        return Settings.load(self.config or named_file())

    @functools.cached_property
    def redactor(self) -> Redactor:
        return self.settings.redactor(self.state_dir)

    @property
    def state_folder(self) -> Path:
        return self.settings.state_folder(self.state_dir)

    def router(self, to: Sequence[str] | StoredSinks | None, **changes: Unpack[RouterOptions]) -> Router:
        options: RouterOptions = {**self.settings.router_options(self.state_dir), "redactor": self.redactor, **changes}
        return Router(to if isinstance(to, StoredSinks) else self.settings.sinks(to or ()), **options)

    def shown(self, name: object) -> str:
        """A path or URL as it may be printed."""
        return self.redactor.scrubber.scrub_credentials(str(name))


def grouped(command: Callable[..., T]) -> Callable[..., T]:
    """Lets a command take a dataclass of options, which Typer sees as separate ones."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    flat = [p for name, p in own.items() if name not in groups]
    flat += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]

    @functools.wraps(command)
    def call(**values: Any) -> T:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        return command(**values)

    vars(call)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    call.__annotations__ = {p.name: p.annotation for p in flat}
    del vars(call)["__wrapped__"]
    return call
