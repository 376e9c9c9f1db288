"""A provider's base URL, from whatever form of it people paste."""

import re
from collections.abc import Mapping
from urllib.parse import quote

import httpx

from trouper.errors import UsageError
from trouper.providers.credentials import aws
from trouper.providers.tables import Provider

_OLLAMA_PORT = 11434
_ADDED_BY_PROTOCOL = {
    "openai-chat": "/chat/completions",
    "openai-responses": "/responses",
    "anthropic": "/v1(/messages)?",
    "gemini": "/models",
    "cohere": r"/v\d(/chat)?",
}


def first_set(names: list[str], variables: Mapping[str, str]) -> str | None:
    return next((name for name in names if variables.get(name, "").strip()), None)


def configured(provider: Provider, variables: Mapping[str, str]) -> tuple[str, str] | None:
    """The address that the user has set, and where."""
    if name := first_set(provider.url_variables, variables):
        return variables[name], name
    if provider.base_url:
        return provider.expanded("base_url", variables), provider.place("base_url")
    return None


def default(provider: Provider, variables: Mapping[str, str]) -> str:
    if provider.platform == "aws":
        region = aws.region_of(provider, variables)
        return f"https://bedrock-runtime.{region}.amazonaws.com{'.cn' * region.startswith('cn-')}"
    if not provider.default_url:
        how = f"Set {provider.url_variables[0]}, or give" if provider.url_variables else "Give"
        raise UsageError(f"{provider.name} needs an address. {how} it a base_url.")
    return provider.default_url


def origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def is_vendors(provider: Provider, url: httpx.URL) -> bool:
    if provider.platform == "aws":
        return bool(re.fullmatch(r"https://.*bedrock-runtime.*\.amazonaws\.com(\.cn)?", origin(url)))
    return origin(url) == origin(httpx.URL(provider.default_url))


def parse(provider: Provider, text: str, place: str) -> httpx.URL:
    """What the protocol's paths are appended to."""
    text = text.strip()
    try:
        url = _ollama(text) if provider.platform == "ollama" else httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) >= 2**16:
        raise UsageError(f"The base URL for {provider.name} must look like https://HOST/v1. Check {place}.")
    path = _path(url) or (_path(httpx.URL(provider.default_url)) if is_vendors(provider, url) else "")
    path = re.sub(f"{_ADDED_BY_PROTOCOL.get(provider.protocol, '')}$", "", path)
    if provider.protocol == "cohere":
        path += "/v2"
    elif provider.protocol == "gemini" and not re.search(r"/v\d\w*(/|$)", path):
        path += "/v1beta"
    elif provider.platform == "ollama" and provider.protocol.startswith("openai"):
        path = re.sub("/(api(/chat|/generate)?|v1)$", "", path) + "/v1"
    return url.copy_with(path=path, fragment=None)


def for_model(
    provider: Provider, url: httpx.URL, model: str, variables: Mapping[str, str], *, is_own: bool
) -> httpx.URL:
    """Azure's older form has a path for each deployment. One in the URL counts if that is this model's own."""
    if provider.platform != "azure":
        return url
    root, *rest = re.split("/openai(?=/|$)", _path(url), maxsplit=1)
    if not rest and root.endswith("/v1"):  # A gateway's.
        return url
    if not rest and root.endswith("/models"):  # Foundry's, whose resource has OpenAI's paths too.
        return url.copy_with(path=f"{root.removesuffix('/models')}/openai/v1").copy_remove_param("api-version")
    name = first_set(["OPENAI_API_VERSION", "AZURE_OPENAI_API_VERSION"], variables)
    version = url.params.get("api-version") or (
        variables[name].strip() if name else provider.expanded("api_version", variables)
    )
    if provider.protocol != "openai-chat" or not version[:1].isdigit():
        return url.copy_with(path=f"{root}/openai/v1").copy_remove_param("api-version")
    deployment = f"/deployments/{quote(model, safe='')}"
    if is_own and rest and rest[0].startswith("/deployments/"):
        deployment = rest[0]
    return url.copy_with(path=f"{root}/openai{deployment}").copy_set_param("api-version", version)


def _path(url: httpx.URL) -> str:
    return url.raw_path.decode().partition("?")[0].rstrip("/")


def _ollama(text: str) -> httpx.URL:
    """OLLAMA_HOST also tells the server where to listen, so it may lack a scheme, a host or a port."""
    if "://" not in text:
        host, slash, path = text.partition("/")
        host = f"[{host}]" if host.count(":") > 1 and "[" not in host else host
        port = "" if re.search(r":\d+$", host) else f":{_OLLAMA_PORT}"
        text = f"https://{text}" if host == "ollama.com" else f"http://{host}{port}{slash}{path}"
    url = httpx.URL(text)
    return url.copy_with(host={"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(url.host, url.host))
