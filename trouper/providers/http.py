"""The HTTP client that all models on one event loop share."""

import httpx
from httpx_aiohttp import HttpxAiohttpClient

from trouper.loops import PerLoop


def _new_client(_: None) -> httpx.AsyncClient:
    # httpx's own pool slows to a crawl under concurrency. Slots bound the connections, so the pool need not.
    # Proxy and CA variables are read by httpx, as usual.
    return HttpxAiohttpClient(limits=httpx.Limits(max_connections=None, keepalive_expiry=30))


_clients = PerLoop(_new_client)


async def client() -> httpx.AsyncClient:
    return await _clients.get(None)
