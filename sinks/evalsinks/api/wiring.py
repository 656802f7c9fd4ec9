"""From what the user gave to sinks, their group in the state folder, and an outbox."""

import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import cast

from evalsinks.api.stored import OutOfReach, StoredSinks
from evalsinks.delivery.addresses import SinkAddress, audience_of
from evalsinks.delivery.groups import SinkGroup
from evalsinks.delivery.guard import GuardedSink
from evalsinks.delivery.outbox.outbox import Outbox
from evalsinks.delivery.settings import DeliverySettings
from evalsinks.delivery.sink import Sink, SinkError, Store, opened
from evalsinks.destinations.urls import sink_from_url
from evalsinks.redaction.redactor import Redactor
from evalsinks.state import SettingsError, StrPath

SinkOrUrl = Sink | StrPath
Sinks = SinkOrUrl | Iterable[SinkOrUrl]


def resolve_sinks(given: Sinks) -> list[Sink]:
    if isinstance(given, StoredSinks):
        return given
    items = [given] if isinstance(given, str | os.PathLike | Sink) else list(given)
    sinks = [sink_from_url(item) if isinstance(item, str | os.PathLike) else item for item in items]
    if not sinks:
        raise SettingsError("give at least one sink")
    if not all(isinstance(sink, Sink) and isinstance(sink.name, str) and sink.name for sink in sinks):
        raise SettingsError("a sink is a URL, a folder, or an object with a `name` and an async `write`")
    if min(len({sink.name for sink in sinks}), len(set(map(_identity, sinks)))) < len(sinks):
        raise SettingsError("two sinks have the same name or destination; give each once, under its own name")
    return sinks


def _url(sink: Sink) -> str | None:
    url = getattr(sink, "url", None)
    return url if isinstance(url, str) else None


def _identity(sink: Sink) -> str:
    return f"{_url(sink) or sink.name} {audience_of(sink)}".rstrip()


def addresses(sinks: Sequence[Sink], redactor: Redactor) -> list[SinkAddress]:
    """Names and URLs should hold no credential. One that does anyway is masked in the name, and the URL not kept."""
    scrub = redactor.scrubber.scrub_credentials
    return [
        SinkAddress(scrub(sink.name), url if (url := _url(sink)) and scrub(url) == url else None, audience_of(sink))
        for sink in sinks
    ]


def make_outlets(
    sinks: Sequence[Sink], redactor: Redactor, policy: DeliverySettings, state_dir: Path
) -> list[GuardedSink]:
    for sink in sinks:
        if use_redactor := getattr(sink, "use_redactor", None):
            use_redactor(redactor)
        if use_state_dir := getattr(sink, "use_state_dir", None):
            use_state_dir(state_dir)
    return [
        GuardedSink(sink, address.name, policy) for sink, address in zip(sinks, addresses(sinks, redactor), strict=True)
    ]


def group_of(sinks: Sequence[Sink], redactor: Redactor, state_dir: Path) -> SinkGroup:
    """Blocks, since the redactor may have to read its key."""
    ordered = sorted(sinks, key=_identity)
    described = list(zip(map(_identity, ordered), addresses(ordered, redactor), strict=True))
    return sinks.group if isinstance(sinks, StoredSinks) else SinkGroup.of(state_dir, described)


def make_outbox(
    sinks: Sequence[Sink], group: SinkGroup, redactor: Redactor, policy: DeliverySettings, state_dir: Path
) -> Outbox:
    outlets = make_outlets(sinks, redactor, policy, state_dir)
    ordered = outlets if isinstance(sinks, StoredSinks) else sorted(outlets, key=lambda outlet: _identity(outlet.sink))
    outbox = Outbox(group, ordered, policy, [outlet.name for outlet in outlets])
    for lane in outbox.lanes:
        if isinstance(lane.outlet.sink, OutOfReach):
            lane.park()
    return outbox


@asynccontextmanager
async def opened_store(source: SinkOrUrl | None, sinks: Sequence[Sink], outbox: Outbox) -> AsyncIterator[Store]:
    """The store to read from, open. One of the router's own sinks is shared, and stays open afterwards."""
    own = {_identity(lane.outlet.sink): lane.outlet for lane in outbox.lanes}
    candidates = sinks if source is None else resolve_sinks([source])
    store = next((sink for sink in candidates if isinstance(sink, Store)), None)
    if store is None:
        raise SettingsError("a run's batches can be read only from a folder or a bucket; name one")
    if outlet := own.get(_identity(store)):
        if await outlet.open():
            raise SinkError("unavailable")
        yield cast(Store, outlet.sink)
    else:
        async with opened(store):
            yield store
