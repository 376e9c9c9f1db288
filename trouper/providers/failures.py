"""A failed model call, and whether another try may help."""

import time
from email.utils import parsedate_to_datetime

import httpx
from pydantic_core import from_json

from trouper.errors import ModelError

_TRANSIENT = {408, 409, 429}


def from_response(response: httpx.Response, who: str, key_advice: str) -> ModelError:
    try:
        detail = describe(from_json(response.content))
    except ValueError:
        detail = response.text.strip()
    status = response.status_code
    transient = (status in _TRANSIENT or status >= 500) and b"insufficient_quota" not in response.content
    transient = {"true": True, "false": False}.get(response.headers.get("x-should-retry", ""), transient)
    advice = {401: f" {key_advice}", 404: " Check the model's name and the base URL."}.get(status, "")
    message = f"{who} answered {status}: {detail[:2000].rstrip('.') or response.reason_phrase}.{advice}"
    return ModelError(message, status=status, transient=transient, retry_after=_retry_after(response.headers))


def describe(body: object) -> str:
    """Providers nest their explanation under different keys."""
    if isinstance(body, list) and body:
        return describe(body[0])
    if isinstance(body, dict):
        for key in ("error", "message", "detail"):
            if body.get(key):
                return describe(body[key])
    return str(body)


def _retry_after(headers: httpx.Headers) -> float | None:
    try:
        if milliseconds := headers.get("retry-after-ms"):
            return float(milliseconds) / 1000
        told = headers.get("retry-after", "")
        return float(told) if told[:1].isdigit() else parsedate_to_datetime(told).timestamp() - time.time()
    except ValueError:
        return None
