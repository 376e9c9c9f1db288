"""A failed model call, sorted by what to do next. A status alone misleads, so the provider's words count too."""

import math
import re
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

import httpx
from pydantic_core import from_json

from trouper.errors import (
    AuthError,
    BadRequest,
    ContextOverflow,
    ModelError,
    ModelNotFound,
    RateLimited,
    TransientError,
)

if TYPE_CHECKING:
    from trouper.providers.endpoint import Endpoint

_LONGEST_DETAIL = 2000
_LABELS = ("code", "type", "status", "status_code", "error_type", "reason", "quotaId")
_NESTS = ("error", "details", "violations")

_SPENT = re.compile(
    r"insufficient.(quota|balance|credits)|credit balance is too low|exceeded_current_quota|billing_|api usage limits"
)
_NOT_SOON = re.compile(r"perday|request too large")
_BAD_KEY = re.compile(r"api.key.(not valid|invalid|expired)|(incorrect|invalid).api.key")
_NO_MODEL = re.compile(r"model.not.(found|exist)|(invalid|unknown).model\b|model identifier is invalid|valid model id")
_OVERFLOW = re.compile(
    r"context.(length|window|size).(has been )?exceeded|max(imum)? (context|prompt|model) length"
    r"|exceed(s|ed)?.{0,30}context.(window|length|size|limit)|(prompt|input|messages) (is )?too long"
    r"|too.many.(\w+.)?tokens"
    r"|input tokens? (count.{0,20})?exceed|reduce the length of the (messages|prompt)|exceeded model token limit"
    r"|range of input length|prompt exceeds max length|longer than the model's context|`inputs` tokens \+"
)
# A stream has no status left to give, so its errors name one.
_NAMED_STATUSES = {
    429: re.compile(r"rate.limit|throttl|resource_exhausted|too_many_requests"),
    401: re.compile(r"authentication_error|permission_(error|denied)|unauthenticated|accessdenied"),
    400: re.compile(r"invalid_(request|prompt|argument|image)|validationexception"),
}


class Failed(Exception):
    """A response that began well holds this error. It is yet to be sorted, and may quote a key."""

    def __init__(self, body: object) -> None:
        self.body = body


def from_response(response: httpx.Response, who: str, endpoint: "Endpoint") -> ModelError:
    try:
        body = from_json(response.content)
    except ValueError:
        body = response.text.strip()
    error = from_body(body or response.reason_phrase, who, endpoint, response.status_code)
    error.transient = {"true": True, "false": False}.get(response.headers.get("x-should-retry", ""), error.transient)
    if (told := _retry_after(response.headers)) is not None:
        error.retry_after = told
    return error


def from_body(body: object, who: str, endpoint: "Endpoint", status: int | None = None) -> ModelError:
    """Without a `status`, the error came after the provider had accepted the request."""
    detail = endpoint.redact(_describe(body))[:_LONGEST_DETAIL].rstrip(".")  # Cut last, or half a key might stay.
    labels = " ".join(str(value) for key in _LABELS for value in _find(body, key)).lower()
    words = f"{labels} {detail.lower()}"
    kind, transient = _sort(status or _named_status(labels), words)
    if "tool_use_failed" in labels or "json_validate_failed" in labels:  # The model slipped, and may not again.
        kind, transient = BadRequest if status else TransientError, True
    if "/v1/responses" in words:
        detail += ". In Trouper, that is the provider `openai-responses:`"
    advice = {AuthError: f" {endpoint.key_advice}", ModelNotFound: " Check the model's name and the base URL."}
    what = f"answered {status}" if status else "failed while answering"
    delay = _seconds(str(next(_find(body, "retryDelay"), "")).removesuffix("s"))
    message = f"{who} {what}: {detail}.{advice.get(kind, '')}"
    return kind(message, status=status, transient=transient, retry_after=delay)


def _sort(status: int, words: str) -> tuple[type[ModelError], bool]:
    if status == 402 or _SPENT.search(words):
        return RateLimited, False
    if status == 429:
        return RateLimited, not _NOT_SOON.search(words)
    if status in (401, 403) or _BAD_KEY.search(words):
        return AuthError, False
    if status == 413 or _OVERFLOW.search(words):
        return ContextOverflow, False
    if status in (408, 409, 424, 498) or status >= 500:
        return TransientError, True
    return ModelNotFound if status == 404 or status < 400 or _NO_MODEL.search(words) else BadRequest, False


def _named_status(labels: str) -> int:
    if number := re.search(r"(?<!\S)[45]\d\d(?!\S)", labels):
        return int(number[0])
    return next((status for status, names in _NAMED_STATUSES.items() if names.search(labels)), 500)


def _describe(body: object) -> str:
    """Providers nest their explanation under different keys."""
    if isinstance(body, list) and body:
        return _describe(body[0])
    if isinstance(body, dict):
        for key in ("error", "message", "Message", "detail"):
            if body.get(key):
                upstream = body.get("metadata")  # OpenRouter's own message says only that another provider failed.
                raw = upstream.get("raw") if isinstance(upstream, dict) else None
                return f"{_describe(body[key])}: {raw}" if raw else _describe(body[key])
    return str(body)


def _find(body: object, key: str) -> Iterator[Any]:
    for each in body if isinstance(body, list) else [body]:
        if isinstance(each, dict):
            if each.get(key):
                yield each[key]
            for nest in _NESTS:
                yield from _find(each.get(nest), key)


def _retry_after(headers: httpx.Headers) -> float | None:
    if (milliseconds := _seconds(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    told = headers.get("retry-after", "")
    try:
        return max(parsedate_to_datetime(told).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return _seconds(told)


def _seconds(text: str) -> float | None:
    try:
        return seconds if 0 <= (seconds := float(text)) < math.inf else None
    except ValueError:
        return None
