"""Bytes of any size as one message: a label, and then the body or, if that is too large, where its chunks are."""

import secrets
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from evalsinks import Payload
from evalsinks.redaction.payload import Kind
from evalsinks.redaction.received import Packed
from evalsinks_service.queues.base import QueueError, identity_of
from evalsinks_service.queues.jetstream.api import Api
from evalsinks_service.queues.jetstream.layout import Stream

_CHUNK_BYTES = 512 << 10
_SPARE = 1024  # For the error that a dead letter gains.


class Described(msgspec.Struct, frozen=True):
    """A payload without its body. `after` are the sequence numbers of messages that its sink must have first."""

    identity: str
    kind: Kind
    key: str
    stamp: int
    streamed: bool
    after: Sequence[int] = ()

    @classmethod
    def of(cls, payload: Payload, identity: str, after: Sequence[int]) -> "Described":
        return cls(identity, payload.kind, payload.key, payload.stamp, payload.streamed, after)

    def restore(self, body: bytes) -> Payload | None:
        """None if it has been damaged."""
        payload = Packed(self.kind, self.key, body, self.stamp, self.streamed).restore()
        return payload if identity_of(payload) == self.identity else None


class Label(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="version", tag="parcel/v1"):
    size: int
    payload: Described | None = None
    chunks: str = ""
    """The subject under which the body is, unless it follows the label."""


_decode_label = msgspec.json.Decoder(Label).decode


def label_of(data: bytes) -> Label | None:
    try:
        return _decode_label(data[: data.index(b"\n")])
    except (ValueError, msgspec.DecodeError):
        return None


class Parcels:
    """Chunks go to `stream`, and are all stored before the message that names them."""

    def __init__(self, api: Api, stream: Stream) -> None:
        self._api, self._stream = api, stream

    async def pack(self, body: bytes, owner: str, payload: Described | None = None) -> bytes:
        label = msgspec.json.encode(Label(len(body), payload))
        if len(label) + len(body) + _SPARE <= self._api.max_data:
            return b"%b\n%b" % (label, body)
        chunked = Label(len(body), payload, self._stream.subject(owner, secrets.token_hex(12)))
        step = min(_CHUNK_BYTES, self._api.max_data)
        try:
            for number, start in enumerate(range(0, len(body), step)):
                await self._api.append(f"{chunked.chunks}.{number}", body[start : start + step])
        except QueueError:
            await self.discard(chunked)
            raise
        return msgspec.json.encode(chunked) + b"\n"

    async def unpack(self, label: Label, data: bytes) -> bytes | None:
        """The body, or None if a chunk is missing."""
        if not label.chunks:
            return data.partition(b"\n")[2]
        pieces: list[bytes] = []
        size = 0
        while size < label.size:
            chunk = await self._api.get(self._stream.name, last_by_subj=f"{label.chunks}.{len(pieces)}")
            if not (chunk and chunk.data):
                return None
            pieces.append(chunk.data)
            size += len(chunk.data)
        return b"".join(pieces)

    async def discard(self, label: Label | None) -> None:
        if label and label.chunks:
            with suppress(QueueError):  # Tidying removes what is left.
                await self._api.purge(self._stream.name, f"{label.chunks}.*")
