"""The sinks of a group in the state folder, made again from their URLs by a process that was never given them."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from evalsinks.delivery.addresses import SinkAddress, audience_of
from evalsinks.delivery.groups import SinkGroup
from evalsinks.delivery.sink import Sink, SinkError
from evalsinks.destinations.urls import sink_from_url
from evalsinks.redaction.payload import Payload
from evalsinks.state import SettingsError


class OutOfReach:
    """Holds the place of a sink that only its own program can make. Its payloads stay where they are."""

    def __init__(self, name: str) -> None:
        self.name = name

    async def write(self, payload: Payload) -> None:
        raise SinkError("misconfigured")


class StoredSinks(list[Sink]):
    """Give it to a router in place of sinks, and the router works on this group.

    `instead` maps a sink's name to the URL that a person has chosen for its backlog, as after a mistake in the first.
    `present` has this process's own sinks' URLs. If they name a service, its token is shown to no other.
    """

    def __init__(self, group: SinkGroup, instead: Mapping[str, str] = {}, present: Sequence[str] = ()) -> None:
        services = set(filter(None, map(_service_of, present)))
        super().__init__(
            sink_from_url(instead[each.name]) if each.name in instead else _remade(each, services)
            for each in group.addresses
        )
        if len({sink.name for sink in self}) < len(self):
            raise SettingsError("these payloads are already addressed to that sink too; choose another, or drop them")
        self.group = group


def _service_of(url: str) -> str | None:
    return url.partition("?")[0].rstrip("/").lower() if url.lower().startswith(("http://", "https://")) else None


def _remade(address: SinkAddress, services: Collection[str]) -> Sink:
    if services and _service_of(address.url or "") not in (None, *services):
        return OutOfReach(address.name)
    if address.url:
        with suppress(SettingsError):
            sink = sink_from_url(address.url)
            # The environment can fill in an endpoint or a project that the first process did not have.
            if (getattr(sink, "url", None), audience_of(sink)) == (address.url, address.audience):
                return sink
    return OutOfReach(address.name)
