"""A small S3 in the test's own loop, which can lack features and give any answer."""

import hashlib
from base64 import b64encode
from collections import deque
from typing import NamedTuple

from aiohttp import web

CANARY = "words-of-the-server"


class Seen(NamedTuple):
    method: str
    key: str
    headers: dict


def error(status, code, headers=None, **fields):
    details = "".join(f"<{name}>{value}</{name}>" for name, value in {"Message": CANARY, **fields}.items())
    return web.Response(status=status, text=f"<Error><Code>{code}</Code>{details}</Error>", headers=headers)


class ScriptedStore:
    """`conditions` and `checksums` are honour, ignore or refuse.

    `script` holds what to do for the next requests, and `always` for all later ones: an async function of the
    request, which returns an answer, or None to go on as usual.
    """

    def __init__(self):
        self.conditions = self.checksums = "honour"
        self.readable = True
        self.script, self.always = deque(), None
        self.seen, self.stored = [], {}

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.endpoint = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def url(self, options=""):
        return f"s3://evals?endpoint={self.endpoint}&{options}"

    def objects(self):
        return {key: body for key, (body, _) in self.stored.items()}

    def answer(self, make):
        async def step(request):
            return make()

        self.always = step

    async def _handle(self, request):
        key = request.path.removeprefix("/evals/")
        self.seen.append(Seen(request.method, key, {name.lower(): value for name, value in request.headers.items()}))
        step = self.script.popleft() if self.script else self.always
        if step and (answer := await step(request)) is not None:
            return answer
        if request.method == "PUT":
            if "expect" in request.headers:
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return self._put(key, request.headers, await request.content.read())
        if not self.readable:
            return error(403, "AccessDenied")
        if key not in self.stored:
            return error(404, "NoSuchKey")
        if request.method == "DELETE":
            del self.stored[key]
            return web.Response(status=204)
        return web.Response(body=self.stored[key][0], headers=self.stored[key][1])

    def _put(self, key, headers, body):
        conditional, checksum = "if-match" in headers or "if-none-match" in headers, "x-amz-checksum-sha256"
        if (conditional and self.conditions == "refuse") or (checksum in headers and self.checksums == "refuse"):
            return error(501, "NotImplemented")
        md5 = hashlib.md5(body)
        if self.checksums != "ignore" and headers.get("content-md5") not in (None, b64encode(md5.digest()).decode()):
            return error(400, "BadDigest")
        etag = self.stored[key][1]["etag"] if key in self.stored else None
        if self.conditions == "honour" and conditional and headers.get("if-match") != etag:
            return error(412, "PreconditionFailed")
        kept = {name: value for name, value in headers.items() if name.startswith("x-amz-meta-")}
        self.stored[key] = body, {**kept, "etag": f'"{md5.hexdigest()}"'}
        echo = {checksum: headers[checksum]} if checksum in headers and self.checksums == "honour" else {}
        return web.Response(headers={**echo, "etag": self.stored[key][1]["etag"]})
