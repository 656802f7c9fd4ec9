"""The streams and consumers, and the refusal to use ones that would lose data."""

import hashlib
from typing import Any, NamedTuple

from evalsinks import SettingsError
from evalsinks_service.queues.base import QueueError, all_of
from evalsinks_service.queues.jetstream.api import NO_STREAM, Api, ApiError
from evalsinks_service.settings import QueueSettings

_OUTCOME_NANOS = 86400 * 10**9
_NEEDS_CLUSTER = 10074
_SAFE_CONSUMER = {"ack_policy": "explicit", "deliver_policy": "all", "max_deliver": -1, "inactive_threshold": 0}


class Stream(NamedTuple):
    name: str
    prefix: str

    def subject(self, *tokens: object) -> str:
        return ".".join([self.prefix, *map(str, tokens)])


def sink_key(name: str) -> str:
    """A sink is known by its name, so its URL can be corrected without losing its backlog."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:12]


class Layout:
    """
    queue     <sink>.<count>                this many payloads for one sink, until that sink has them
    chunks    <sink>.<parcel>.<n>           the body of one that is past the message limit
    dead      <sink>.1                      dead letters
    outcomes  <payload or message>.<sink>   the latest outcome, for a day; `health.<sink>` is the latest of any
    runs      <run>.item.<kind>.<name>      the shelf of live runs, with its own chunks
    """

    def __init__(self, settings: QueueSettings) -> None:
        self.settings = settings
        self.queue, self.chunks, self.dead, self.outcomes, self.runs = (
            Stream(f"{settings.name}_{part}".upper(), f"{settings.name}.{part}")
            for part in ("queue", "chunks", "dead", "outcomes", "runs")
        )

    def _configs(self) -> dict[Stream, dict[str, Any]]:
        size = self.settings.max_bytes
        safe = {"storage": "file", "retention": "limits", "discard": "new", "max_age": 0, "max_msgs_per_subject": -1}
        recent = {"discard": "old", "max_age": _OUTCOME_NANOS, "max_msgs_per_subject": 1}
        return {
            # A work queue keeps a message that no consumer wants yet. Interest retention acknowledges and drops it.
            self.queue: safe | {"retention": "workqueue", "max_bytes": size},
            self.chunks: safe | {"max_bytes": size},
            self.runs: safe | {"max_bytes": size},
            self.dead: safe | {"max_bytes": size // 2},
            self.outcomes: safe | recent | {"max_bytes": size // 2},
        }

    async def prepare(self, api: Api) -> None:
        """Raises `SettingsError`."""
        try:
            await all_of(self._prepare(api, stream, config) for stream, config in self._configs().items())
        except QueueError as error:
            if isinstance(error, ApiError) and error.code == _NEEDS_CLUSTER:
                raise SettingsError("the queue is one server, not a cluster; set service.queue.replicas = 1") from None
            where = "JetStream needs service.queue.replicas nodes in its cluster, each with room for 4 x max_bytes"
            raise SettingsError(f"the queue's streams cannot be made: {where}. {error}") from None

    async def _prepare(self, api: Api, stream: Stream, config: dict[str, Any]) -> None:
        wanted: dict[str, Any] = config | {"subjects": [stream.subject(">")]}
        try:
            found = (await api.call(f"STREAM.INFO.{stream.name}"))["config"]
        except ApiError as error:
            if error.code != NO_STREAM:
                raise
            await api.call(
                f"STREAM.CREATE.{stream.name}",
                name=stream.name,
                num_replicas=self.settings.replicas,
                **wanted,
            )
            return
        size = wanted.pop("max_bytes")
        # From 2.12, a stream can be set to acknowledge before it writes, whatever the server's sync_interval.
        _require({"persist_mode": "default"} | found, wanted | {"persist_mode": "default"}, f"stream {stream.name}")
        # The server would drop the oldest messages to fit a smaller size, so a stream only ever grows.
        replicas = max(found["num_replicas"], self.settings.replicas)
        grown = found | {"max_bytes": max(size, found["max_bytes"]), "num_replicas": replicas}
        if grown != found:
            await api.call(f"STREAM.UPDATE.{stream.name}", **grown)

    async def prepare_consumer(self, api: Api, key: str) -> None:
        """Make the sink's durable consumer, or bring it up to date."""
        config = _SAFE_CONSUMER | {"filter_subject": self.queue.subject(key, "*"), "durable_name": key}
        # Without a bound on what is unacknowledged, payloads that wait for a retry hold up none behind them.
        config |= {"ack_wait": int(self.settings.ack_wait * 1e9), "max_ack_pending": -1}
        await api.call(f"CONSUMER.CREATE.{self.queue.name}.{key}", stream_name=self.queue.name, config=config)


def _require(found: dict[str, Any], wanted: dict[str, Any], what: str) -> None:
    for key, value in wanted.items():
        if found.get(key) != value:
            advice = "correct it, or choose another service.queue.name"
            raise SettingsError(f"the queue's {what} could lose data: its {key} must be {value}; {advice}")
