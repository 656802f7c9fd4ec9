"""The sink's public face and its life cycle."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from evalsinks.delivery.sink import Hint
from evalsinks.destinations.otel.settings import Settings, Signal, TlsFiles
from evalsinks.redaction.payload import Payload, require_payload
from evalsinks.redaction.redactor import Redactor
from evalsinks.runtime.forks import fork_gate
from evalsinks.runtime.threads import Threads
from evalsinks.state import StrPath

if TYPE_CHECKING:
    from evalsinks.destinations.otel.counting import Stream
    from evalsinks.destinations.otel.exporter import Exporter
    from evalsinks.destinations.otel.progress import Ledger


class OTelSink:
    """Sends results as spans, events and metrics over OTLP, and returns once the destination has acknowledged them.

    Whatever is not given comes from the `OTEL_*` variables as they are now. `headers` add to those of the
    environment. `timeout` is for one request, in seconds. The application's global providers are not used.
    """

    accepts = frozenset({"report", "samples", "run", "events"})
    transport_options = frozenset({"compression"})

    def __init__(
        self,
        url: str = "otlp:",
        *,
        name: str | None = None,
        signals: Iterable[Signal] | None = None,
        headers: Mapping[str, str] = {},
        resource: Mapping[str, str | int | float | bool] = {},
        compression: Literal["gzip", "none"] | None = None,
        timeout: float | None = None,
        certificate: StrPath | None = None,
        client_certificate: StrPath | None = None,
        client_key: StrPath | None = None,
    ) -> None:
        tls = TlsFiles(certificate, client_certificate, client_key)
        self._settings = Settings(url, signals, headers, compression, timeout, tls, resource)
        self.name = name or self._settings.name
        self.url = self._settings.url
        self.audience, self.account = self._settings.audience, self._settings.account
        self._redactor: Redactor | None = None
        self._state_dir: Path | None = None
        self._threads = Threads(1)  # Building holds the interpreter's lock, so more would not help.
        self._pid = os.getpid()
        self._memory: tuple[Ledger, Stream] | None = None  # Outlasts closing, but not a fork.
        self._exporter: Exporter | None = None
        self._users = 0

    @classmethod
    def from_url(cls, url: str) -> Self:
        return cls(url)

    def use_redactor(self, redactor: Redactor) -> None:
        self._redactor = redactor

    def use_state_dir(self, state_dir: Path) -> None:
        """Where the processes of one machine note what is in their totals."""
        self._state_dir = state_dir

    async def __aenter__(self) -> Self:
        self._forget_parent()
        if self._exporter is None:
            exporter = await self._threads.run(self._prepare)
            self._exporter = self._exporter or exporter
        self._users += 1
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._forget_parent()
        self._users = max(0, self._users - 1)
        if self._exporter and not self._users:
            exporter, self._exporter = self._exporter, None
            await exporter.close()

    async def write(self, payload: Payload) -> Sequence[Hint] | None:
        require_payload(payload)
        return await self._opened().write(payload) or None

    async def check(self) -> Sequence[Hint] | None:
        """Send an empty request for each signal."""
        async with self:
            return await self._opened().check() or None

    @fork_gate
    def _prepare(self) -> "Exporter":
        """Imports, and reads the key's and the certificates' files. It connects to nothing."""
        from evalsinks.destinations.otel.counting import Stream
        from evalsinks.destinations.otel.exporter import Exporter
        from evalsinks.destinations.otel.progress import Ledger

        self._memory = self._memory or (Ledger(), Stream())
        return Exporter(self._settings, self._redactor or Redactor(), *self._memory, self._threads, self._state_dir)

    def _opened(self) -> "Exporter":
        self._forget_parent()
        if self._exporter is None:
            raise RuntimeError("open the sink in this process first, with `async with`")
        return self._exporter

    def _forget_parent(self) -> None:
        """A forked child counts from zero, under its own instance id and on its own connections."""
        if self._pid != os.getpid():
            self._pid, self._memory, self._exporter, self._users = os.getpid(), None, None, 0
