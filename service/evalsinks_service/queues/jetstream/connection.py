"""The connection to NATS: its options, and reconnecting."""

import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import anyio
import nats.errors
from nats.aio.client import Client

from evalsinks import SettingsError
from evalsinks.redaction.scrubbing import remember_secret
from evalsinks.runtime.tasks import Notifier
from evalsinks.state import absolute
from evalsinks_service.logs import log
from evalsinks_service.queues.jetstream.background import in_background
from evalsinks_service.settings import QueueSettings

_START_SECONDS = 20
_REFUSED = (
    "the queue refused the credentials; set EVALSINKS_QUEUE_USER and EVALSINKS_QUEUE_PASSWORD, "
    "EVALSINKS_QUEUE_TOKEN, or service.queue.credentials_file"
)
_TOO_OLD = "the queue needs nats-server 2.10.23 or later; earlier ones acknowledge before they sync"
_UNTRUSTED = "the TLS handshake with the queue failed; see service.queue.certificate and client_certificate"
_UNREACHABLE = "the queue cannot be reached; check its URL, that it is running, and that both sides agree on TLS"


class NatsConnection:
    """Holds a nats-py client, and replaces it when it closes for good, as it does after most server errors."""

    def __init__(self, settings: QueueSettings) -> None:
        self.client = Client()
        self._options = _options(settings)
        self._closed = Notifier()
        self._has_connected = self._is_lost = False

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Raises `SettingsError` if there is no first connection, or the server is too old."""
        try:
            with anyio.move_on_after(_START_SECONDS):
                await self._connect()
            if not self.client.is_connected:
                raise SettingsError(_UNREACHABLE)
            version = self.client.connected_server_version
            if (version.major, version.minor, version.patch) < (2, 10, 23):
                raise SettingsError(_TOO_OLD)
            async with in_background(self._replace_closed_clients):
                yield
        finally:
            with anyio.move_on_after(2, shield=True), suppress(Exception):  # It may never have opened.
                await self.client.close()

    async def _connect(self) -> None:
        while True:
            self.client = Client()
            try:
                await self.client.connect(
                    **self._options, error_cb=self._on_error, closed_cb=self._on_closed, reconnected_cb=self._on_back
                )
            except SettingsError:
                raise
            except Exception as error:
                await self._on_error(error)
                await anyio.sleep(1)
            else:
                self._has_connected, self._is_lost = True, False
                return

    async def _replace_closed_clients(self) -> None:
        while True:
            await self._closed.until(lambda: self.client.is_closed)
            log.warning("the queue closed the connection; making a new one")
            await self._connect()

    async def _on_error(self, error: Exception) -> None:
        """Raising here ends the first `connect`, which would otherwise try wrong credentials for ever."""
        refused = "authorization" in str(error).lower() or isinstance(error, nats.errors.InvalidUserCredentialsError)
        if (refused or isinstance(error, ssl.SSLError)) and not self._has_connected:
            raise SettingsError(_REFUSED if refused else _UNTRUSTED) from None
        if not (refused or self.client.is_connected or self._is_lost):
            self._is_lost = True
            log.warning("a server of the queue cannot be reached; trying on", servers=self._options["servers"])

    async def _on_back(self) -> None:
        self._is_lost = False
        log.warning("the connection to the queue was lost, and is back")

    async def _on_closed(self) -> None:
        self._closed.notify()


def _servers(urls: str) -> list[str]:
    servers = [url.strip() for url in urls.split(",")]
    if "@" in urls:
        raise SettingsError("the queue's URL must not hold credentials; set EVALSINKS_QUEUE_USER and _PASSWORD")
    with suppress(ValueError):
        parts = list(map(urlsplit, servers))
        if all(p.scheme in ("nats", "tls") and p.hostname and p.port != 0 and not p.query for p in parts):
            return servers
    raise SettingsError(
        "the queue's URL is written as nats://host:4222 or tls://host:4222, with commas between several"
    )


def _tls(settings: QueueSettings) -> ssl.SSLContext:
    files = (settings.certificate, settings.client_certificate, settings.client_key)
    authority, certificate, key = (absolute(name) if name else None for name in files)
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except OSError:
        raise SettingsError("service.queue.certificate, client_certificate or client_key cannot be read") from None
    return context


def _options(settings: QueueSettings) -> dict[str, Any]:
    servers = _servers(settings.url or "")
    options: dict[str, Any] = {
        "servers": servers,
        "name": "evalsinks",
        "max_reconnect_attempts": -1,
        "reconnect_time_wait": 0.5,
        "ping_interval": 3,  # A node that has gone silent is left within ten seconds.
    }
    for name in ("user", "password", "token"):
        options[name] = os.environ.get(f"EVALSINKS_QUEUE_{name.upper()}", "").strip() or None
    for name in ("password", "token"):
        remember_secret(options[name] or "")
    if settings.credentials_file:
        if not os.access(path := absolute(settings.credentials_file), os.R_OK):
            raise SettingsError("service.queue.credentials_file cannot be read")
        options["user_credentials"] = path
    if settings.certificate or settings.client_certificate or any(url.startswith("tls:") for url in servers):
        options["tls"] = _tls(settings)
    return options
