"""Health probes for an orchestrator. They say yes or no and nothing else, so they need no token."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from trouper.errors import UsageError


@asynccontextmanager
async def serve_probes(host: str, port: int, is_ready: Callable[[], bool]) -> AsyncIterator[str]:
    """`/healthz` answers while the loop turns, and `/readyz` while there is a broker to take work from."""

    async def answer(request: web.BaseRequest) -> web.Response:
        if request.path not in ("/healthz", "/readyz"):
            return web.Response(status=404, text="Ask for /healthz or /readyz.\n")
        is_well = request.path == "/healthz" or is_ready()
        return web.Response(status=200 if is_well else 503, text="ok\n" if is_well else "not ready\n")

    runner = web.ServerRunner(web.Server(answer, access_log=None))
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise UsageError(
                f"Cannot serve probes on {host}:{port}: {error.strerror}. Choose another address."
            ) from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
