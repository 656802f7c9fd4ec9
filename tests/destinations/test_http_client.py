import asyncio
import inspect

import aiohttp
from aiohttp import web

from evalsinks.delivery.sink import on_progress
from evalsinks.destinations.http_client import HttpClient
from evalsinks.destinations.network import NetworkErrorKind


async def test_every_error_of_aiohttp_comes_back_as_data(monkeypatch):
    kinds = [kind for _, kind in inspect.getmembers(aiohttp.client_exceptions, inspect.isclass)]
    errors = [kind.__new__(kind) for kind in kinds if issubclass(kind, aiohttp.ClientError)]
    assert len(errors) > 20
    pool = HttpClient("http://127.0.0.1:1", None, {}, None)
    for error in [*errors, OSError(), UnicodeError(), aiohttp.http.HttpProcessingError()]:

        def fail(*args, error=error, **kwargs):
            raise error

        monkeypatch.setattr(aiohttp.ClientSession, "request", fail)
        assert isinstance(await pool.send("GET", "/", b""), NetworkErrorKind)
    await pool.close()


async def test_a_long_upload_counts_as_progress_and_ends_when_the_pool_closes():
    async def never_read(request):
        await asyncio.Event().wait()

    runner = web.ServerRunner(web.Server(never_read, handler_cancellation=True), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    pool, moved = HttpClient(f"http://127.0.0.1:{runner.addresses[0][1]}", None, {}, None), asyncio.Event()
    on_progress.set(moved.set)
    async with asyncio.timeout(20):
        upload = asyncio.create_task(pool.send("POST", "/", bytes(30_000_000)))
        await moved.wait()
        await pool.close()
        assert await upload is NetworkErrorKind.DISCONNECTED
    await runner.cleanup()


async def test_a_proxy_sees_no_header_that_is_meant_for_a_tls_server(monkeypatch):
    seen = []

    async def refuse(reader, writer):
        seen.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        pool = HttpClient("https://127.0.0.1:1", None, {"authorization": "Bearer canary", "x-api-key": "canary"}, None)
        assert await pool.send("GET", "/", b"") is NetworkErrorKind.PROXY
        await pool.close()
    assert seen[0].startswith(b"CONNECT")
    assert b"canary" not in seen[0]
