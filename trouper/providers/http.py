"""The connection pools that all models on one event loop share."""

import urllib.request

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from trouper.loops import PerLoop, streamed

_PIECE = 2**20  # aiohttp warns that more at once holds up the loop.


def proxy_for(url: httpx.URL) -> str | None:
    """From HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _new_transport(proxy: str | None) -> httpx.AsyncBaseTransport:
    # httpx's own pool slows to a crawl under concurrency. Slots bound the connections, so this one need not.
    # It trusts SSL_CERT_FILE or SSL_CERT_DIR, as httpx does.
    limits = httpx.Limits(max_connections=None, keepalive_expiry=30)
    return AiohttpTransport(limits=limits, proxy=httpx.Proxy(proxy) if proxy else None)


_transports = PerLoop(_new_transport)


async def post(
    url: httpx.URL, headers: dict[str, str], body: bytes, timeout: float, proxy: str | None
) -> httpx.Response:
    """Without httpx's client, whose cookie jar would be shared between users."""
    extensions = {"timeout": httpx.Timeout(timeout, connect=min(timeout, 10)).as_dict()}
    content = body if len(body) <= _PIECE else streamed(body[at : at + _PIECE] for at in range(0, len(body), _PIECE))
    headers = headers | {"content-length": str(len(body))}
    request = httpx.Request("POST", url, headers=headers, content=content, extensions=extensions)
    try:
        return await (await _transports.get(proxy)).handle_async_request(request)
    except aiohttp.ClientResponseError as error:  # The transport lets this one through.
        raise httpx.RemoteProtocolError(error.message) from None
