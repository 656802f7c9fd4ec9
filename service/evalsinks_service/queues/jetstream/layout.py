"""The streams and consumers, and the refusal to use ones that would lose data."""

import hashlib
from typing import Any, NamedTuple

from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, StreamConfig

from evalsinks import SettingsError
from evalsinks.runtime.tasks import gather
from evalsinks_service.queues.base import QueueError
from evalsinks_service.queues.jetstream.client import NO_STREAM, RETRY_SECONDS, JetStreamError, RetryingClient
from evalsinks_service.settings import QueueSettings

_OUTCOME_SECONDS = 86400
_NEEDS_CLUSTER = 10074
_UNLIMITED = -1


class StreamName(NamedTuple):
    """A stream's name, and the prefix of its subjects."""

    name: str
    prefix: str

    def subject(self, *tokens: object) -> str:
        return ".".join([self.prefix, *map(str, tokens)])


def sink_key(name: str) -> str:
    """A sink's token in subjects. It comes from the name, so that correcting a URL keeps the backlog."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:12]


class StreamLayout:
    """The five streams, and their subjects.

    queue     <sink>.<count>                this many payloads for one sink, until that sink has them
    chunks    <sink>.<random>.<n>           the body of one that is past the message limit
    dead      <sink>.1                      dead letters
    outcomes  <payload or message>.<sink>   the latest outcome, for a day; `health.<sink>` is the latest of any
    runs      <run>.item.<kind>.<name>      live runs' batches and notes, with their own chunks
    """

    def __init__(self, settings: QueueSettings) -> None:
        self.settings = settings
        self.queue, self.chunks, self.dead, self.outcomes, self.runs = (
            StreamName(f"{settings.name}_{part}".upper(), f"{settings.name}.{part}")
            for part in ("queue", "chunks", "dead", "outcomes", "runs")
        )

    def _configs(self) -> dict[StreamName, dict[str, Any]]:
        size = self.settings.max_bytes
        safe = {"storage": "file", "retention": "limits", "discard": "new", "max_age": 0, "max_msgs_per_subject": -1}
        recent = {"discard": "old", "max_age": _OUTCOME_SECONDS, "max_msgs_per_subject": 1}
        return {
            # A work queue keeps a message that no consumer wants yet. Interest retention acknowledges and drops it.
            self.queue: safe | {"retention": "workqueue", "max_bytes": size},
            self.chunks: safe | {"max_bytes": size},
            self.runs: safe | {"max_bytes": size},
            self.dead: safe | {"max_bytes": size // 2},
            self.outcomes: safe | recent | {"max_bytes": size // 2},
        }

    async def prepare(self, jetstream: RetryingClient) -> None:
        """Make the streams, or check and grow those that exist. Raises `SettingsError`."""
        try:
            await gather(self._prepare(jetstream, stream, config) for stream, config in self._configs().items())
        except QueueError as error:
            if isinstance(error, JetStreamError) and error.code == _NEEDS_CLUSTER:
                raise SettingsError("the queue is one server, not a cluster; set service.queue.replicas = 1") from None
            where = "JetStream needs service.queue.replicas nodes in its cluster, each with room for 4 x max_bytes"
            raise SettingsError(f"the queue's streams cannot be made: {where}. {error}") from None

    async def _prepare(self, jetstream: RetryingClient, stream: StreamName, config: dict[str, Any]) -> None:
        wanted: dict[str, Any] = config | {"subjects": [stream.subject(">")]}
        try:
            found = (await jetstream.info(stream.name)).config
        except JetStreamError as error:
            if error.code != NO_STREAM:
                raise
            await jetstream.call(
                lambda js: js.add_stream(name=stream.name, num_replicas=self.settings.replicas, **wanted)
            )
            return
        size = wanted.pop("max_bytes")
        # From 2.12, a stream can be set to acknowledge before it writes, whatever the server's sync_interval.
        _require(found, wanted | ({"persist_mode": "default"} if found.persist_mode else {}))
        # The server would drop the oldest messages to fit a smaller size, so a stream only ever grows.
        size = _UNLIMITED if found.max_bytes == _UNLIMITED else max(size, found.max_bytes or 0)
        grown = found.evolve(max_bytes=size, num_replicas=max(found.num_replicas or 1, self.settings.replicas))
        if grown != found:
            await jetstream.call(lambda js: js.update_stream(grown))

    async def prepare_consumer(self, jetstream: RetryingClient, key: str, retry_for: float = RETRY_SECONDS) -> None:
        """Make the sink's durable consumer, or bring it up to date."""
        config = ConsumerConfig(
            name=key,
            durable_name=key,
            filter_subject=self.queue.subject(key, "*"),
            deliver_policy=DeliverPolicy.ALL,
            ack_policy=AckPolicy.EXPLICIT,
            ack_wait=self.settings.ack_wait,
            max_deliver=-1,
            max_ack_pending=-1,  # So that payloads which wait for a retry hold up none behind them.
            inactive_threshold=0,
        )
        await jetstream.call(lambda js: js.add_consumer(self.queue.name, config), retry_for)


def _require(found: StreamConfig, wanted: dict[str, Any]) -> None:
    for key, value in wanted.items():
        if getattr(found, key) != value:
            advice = "correct it, or choose another service.queue.name"
            raise SettingsError(f"the queue's stream {found.name} could lose data: its {key} must be {value}; {advice}")
