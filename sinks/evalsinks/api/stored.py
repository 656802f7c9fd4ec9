"""The sinks of a group in the state folder, made again from their URLs by a process that was never given them."""

from collections.abc import Mapping
from contextlib import suppress

from evalsinks.delivery.addresses import Address, audience_of
from evalsinks.delivery.groups import Group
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
    """

    def __init__(self, group: Group, instead: Mapping[str, str] = {}) -> None:
        super().__init__(
            sink_from_url(instead[each.name]) if each.name in instead else _remade(each) for each in group.addresses
        )
        if len({sink.name for sink in self}) < len(self):
            raise SettingsError("these payloads are already addressed to that sink too; choose another, or drop them")
        self.group = group


def _remade(address: Address) -> Sink:
    if address.url:
        with suppress(SettingsError):
            sink = sink_from_url(address.url)
            # The environment can fill in an endpoint or a project that the first process did not have.
            if (getattr(sink, "url", None), audience_of(sink)) == (address.url, address.audience):
                return sink
    return OutOfReach(address.name)
