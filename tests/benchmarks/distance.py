"""Putting a server on this machine far away."""

import asyncio
import contextlib
import multiprocessing
import time

from tests.support.servers import free_port, is_listening


def _delay(port, upstream, seconds):
    async def pump(reader, writer, delay):
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                loop.call_later(delay, writer.write, data) if delay else writer.write(data)
        loop.call_later(delay, writer.close)

    async def serve(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", upstream)
        await asyncio.gather(pump(from_client, to_server, 0), pump(from_server, to_client, seconds))

    async def main():
        await (await asyncio.start_server(serve, "127.0.0.1", port)).serve_forever()

    asyncio.run(main())


@contextlib.contextmanager
def far_away(endpoint, seconds):
    """A proxy that holds back each answer."""
    if not seconds:
        yield endpoint
        return
    port = free_port()
    process = multiprocessing.get_context("spawn").Process(
        target=_delay, args=(port, int(endpoint.rpartition(":")[2]), seconds)
    )
    process.start()
    try:
        while not is_listening(port):
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
