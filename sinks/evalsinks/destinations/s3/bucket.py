"""Objects under one prefix: put, get, list and probe."""

import hashlib
import re
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, Self
from urllib.parse import quote, unquote_plus, urlencode

from evalsinks.delivery.sink import Hint, SinkError, StoredObject
from evalsinks.destinations.s3.client import S3Client
from evalsinks.destinations.s3.hints import S3Hint, S3Note
from evalsinks.destinations.s3.replies import Reply, xml
from evalsinks.redaction.payload import Payload, digest_of

NO_STAMP = -1
STAMP_HEADER = "x-amz-meta-evalsinks-stamp"

_SHA256_HEADER = "x-amz-checksum-sha256"
_PROBE_KEY = ".evalsinks-check"
_HASH_ON_LOOP_BYTES = 256 * 1024
_CONTENT_TYPES = {
    "report": "application/json",
    "run": "application/json",
    "samples": "application/x-ndjson",
    "events": "application/x-ndjson",
    "dashboard": "text/html; charset=utf-8",
}


class S3Object(NamedTuple):
    body: bytes
    digest: str
    stamp: int
    type: str
    etag: str = ""

    @classmethod
    def of(cls, payload: Payload) -> Self:
        type = "application/gzip" if payload.key.endswith(".jsonl.gz") else _CONTENT_TYPES[payload.kind]
        return cls(payload.body, payload.digest, payload.stamp, type)


class ConditionRefusedError(SinkError):
    """The store may lack conditional writes."""


class S3Bucket:
    def __init__(self, client: S3Client) -> None:
        self.client = client
        self._root = client.settings.root
        self._storage_headers = client.settings.storage_headers
        # The signature covers the body's hash, but not every store compares the two. One that has verified the
        # checksum header repeats it; until then, and for any other, an MD5 goes along.
        self._verifies_sha256: bool | None = client.place.is_aws or None

    async def put(self, key: str, content: S3Object, condition: Mapping[str, str] = {}) -> bool:
        """Whether it was stored, which only a failed condition prevents."""
        headers = {**self._storage_headers, **condition, "content-type": content.type}
        if content.stamp != NO_STAMP:
            headers[STAMP_HEADER] = str(content.stamp)
        reply = await self._put_with_checksum(key, content, headers)
        if reply.has_object:
            return True
        if condition and (reply.status == 412 or reply.code == "NoSuchKey"):
            return False
        if condition and reply.refuses_a_header:
            raise ConditionRefusedError(*reply.meaning)
        if reply.meaning[1] is S3Hint.MAY_NOT_PUT:
            self.client.forget()  # Some stores answer so to revoked keys, and the remedy can be another role.
        raise reply.error()

    async def _put_with_checksum(self, key: str, content: S3Object, headers: dict[str, str]) -> Reply:
        verifies, path = self._verifies_sha256, self._path(key)
        if not verifies:
            headers["content-md5"] = await self._hash(_md5, content.body)
        sha256 = {} if verifies is False else {_SHA256_HEADER: b64encode(bytes.fromhex(content.digest)).decode()}
        if self.client.place.is_aws:  # A bucket with Object Lock wants this or an MD5.
            sha256["x-amz-sdk-checksum-algorithm"] = "SHA256"
        reply = await self.client.request("PUT", path, headers | sha256, content.body, content.digest)
        if verifies is None and reply.refuses_a_header:
            reply = await self.client.request("PUT", path, headers, content.body, content.digest)
        if verifies is None and reply.has_object:
            self._verifies_sha256 = _SHA256_HEADER in reply.headers
        return reply

    async def get(self, key: str) -> Reply | None:
        reply = await self.client.request("GET", self._path(key))
        if reply.code == "NoSuchKey":
            return None
        if not reply.has_object:
            raise reply.error()
        return reply

    async def content(self, key: str) -> S3Object | None:
        """What the key holds. Another program's object has no stamp, which ranks below every stamp."""
        if (reply := await self.get(key)) is None:
            return None
        stamp = re.fullmatch(r"[0-9]{1,20}", reply.headers.get(STAMP_HEADER, ""))
        type = re.fullmatch(r"[ -~]+", reply.headers.get("content-type", ""))
        digest = await self._hash(digest_of, reply.body)
        return S3Object(
            reply.body,
            digest,
            int(stamp[0]) if stamp else NO_STAMP,
            type[0] if type else "application/octet-stream",
            reply.headers["etag"],
        )

    async def list(self, prefix: str) -> AsyncIterator[StoredObject]:
        query = {"list-type": "2", "encoding-type": "url", "prefix": self._root + prefix}
        while True:
            page, token = _page(await self.client.request("GET", f"?{urlencode(query, quote_via=quote)}"))
            for key, size, modified in page:
                if not key.endswith("/"):  # Consoles make such objects to show a folder.
                    yield StoredObject(key.removeprefix(self._root), size, modified)
            if not token:
                return
            query["continuation-token"] = token

    async def probe(self) -> Sequence[Hint]:
        """Put with a wrong checksum. A store complains of that only if the put is allowed, and keeps nothing."""
        path, body = self._path(_PROBE_KEY), b"probe"
        headers = {**self._storage_headers, "content-md5": _md5(b"other")}
        reply = await self.client.request("PUT", path, headers, body, digest_of(body))
        notes = []
        if reply.has_object:
            if (await self.client.request("DELETE", path)).status not in (200, 204):
                notes.append(S3Note.PROBE_LEFT)
        elif reply.code not in ("BadDigest", "InvalidDigest"):
            raise reply.error()
        return notes if await self._may_read(path) else [*notes, S3Note.PUT_ONLY]

    async def _may_read(self, path: str) -> bool:
        """Raises if the bucket is missing, which MinIO finds only after the checksum."""
        reply = await self.client.request("GET", path)
        if reply.code == "NoSuchKey" or reply.has_object:
            return True
        if reply.meaning[1] is S3Hint.MAY_NOT_READ:
            # A part of an upload that does not exist needs only the right to put.
            reply = await self.client.request("PUT", f"{path}?partNumber=1&uploadId=none")
            if reply.code != "NoSuchBucket":
                return False
        raise reply.error()

    def _path(self, key: str) -> str:
        return quote(f"/{self._root}{key}")

    async def _hash(self, function: Callable[[bytes], str], body: bytes) -> str:
        return function(body) if len(body) <= _HASH_ON_LOOP_BYTES else await self.client.threads.run(function, body)


def _md5(body: bytes) -> str:
    return b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()


def _page(reply: Reply) -> tuple[list[StoredObject], str | None]:
    """A listing's objects, and the token for the next page."""
    document = xml(reply.body)
    if reply.status != 200 or document is None or not document.tag.endswith("ListBucketResult"):
        raise reply.error()
    unescaped = unquote_plus if document.findtext("{*}EncodingType") == "url" else str
    token = document.findtext("{*}NextContinuationToken")
    if token or document.findtext("{*}IsTruncated") != "true":
        with suppress(ValueError):
            fields = [
                [found.findtext(name, "") for name in ("{*}Key", "{*}Size", "{*}LastModified")]
                for found in document.iterfind("{*}Contents")
            ]
            page = [StoredObject(unescaped(key), int(size), datetime.fromisoformat(at)) for key, size, at in fields]
            return page, token
    raise SinkError("misconfigured", S3Hint.NOT_S3)
