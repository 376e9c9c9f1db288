"""OAuth 2: the device flow (RFC 8628), the code flow with PKCE on loopback (RFC 7636 and 8252), and refreshing."""

import secrets
import time
from base64 import urlsafe_b64encode
from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any

import httpx
from pydantic import AliasChoices, BaseModel, Field, ValidationError

from trouper.errors import AuthError, TransientError, UsageError, explain
from trouper.providers import references
from trouper.providers.credentials.keys import TIMEOUT, redact
from trouper.providers.credentials.logins import Login
from trouper.providers.tables import Provider

Show = Callable[[str, str | None], None]
"""Sends the user to a URL, with any code to be typed there."""

_EARLY = 60
_PATIENCE = 600
_SECRET_FIELDS = ("client_secret", "refresh_token", "code", "code_verifier", "device_code")


class _Token(BaseModel):
    access_token: str = Field(min_length=1)
    refresh_token: str | None = None
    expires_in: float | None = Field(default=None, allow_inf_nan=False)


class _Device(BaseModel):
    device_code: str
    user_code: str
    url: str = Field(validation_alias=AliasChoices("verification_uri_complete", "verification_uri", "verification_url"))
    expires_in: float = _PATIENCE
    interval: float = Field(default=5, ge=0)


class _Refusal(AuthError):
    code = ""


class Client:
    """All of it blocks."""

    def __init__(self, provider: Provider, variables: Mapping[str, str]) -> None:
        assert provider.oauth
        self._name, self._flow, place = provider.name, provider.oauth, provider.place("oauth")
        id, secret, self.token_url, self._start_url = (
            references.expand(each, variables, place)
            for each in (
                self._flow.client_id,
                self._flow.client_secret,
                self._flow.token_url,
                self._flow.device_url or self._flow.authorize_url,
            )
        )
        if not (_is_private(self.token_url) and _is_private(self._start_url)):
            raise UsageError(f"The URLs of {place} must begin with https://, or be on loopback.")
        self.secrets: tuple[str, ...] = (secret,)
        self._identity = {"client_id": id} | ({"client_secret": secret} if secret else {})
        self._wishes = self._flow.params | ({"scope": " ".join(self._flow.scopes)} if self._flow.scopes else {})

    def log_in(self, login: Login, show: Show) -> Login:
        try:
            return self._by_device(login, show) if self._flow.device_url else self._by_browser(login, show)
        except ValidationError as error:
            raise AuthError(f"The OAuth server of {self._name} gave no device code. {explain(error)}.") from None

    def refresh(self, login: Login) -> Login:
        try:
            return self._redeem(login, grant_type="refresh_token", refresh_token=login.refresh_token)
        except _Refusal as refusal:
            raise AuthError(f"{refusal} Run `trouper login {self._name}`.") from None

    def _by_device(self, login: Login, show: Show) -> Login:
        device = _Device.model_validate(self._post(self._start_url, self._wishes))
        show(device.url, device.user_code)
        pause, deadline = device.interval, time.monotonic() + device.expires_in
        while time.monotonic() < deadline:
            time.sleep(pause)
            try:
                grant = "urn:ietf:params:oauth:grant-type:device_code"
                return self._redeem(login, grant_type=grant, device_code=device.device_code)
            except TransientError:
                pause = 2 * pause or 1
            except _Refusal as refusal:
                if refusal.code not in ("authorization_pending", "slow_down"):
                    raise
                pause += 5 * (refusal.code == "slow_down")
        raise AuthError(f"The code has expired. Run `trouper login {self._name}` again.")

    def _by_browser(self, login: Login, show: Show) -> Login:
        from trouper.providers.credentials.redirect import Redirect

        state, verifier = secrets.token_urlsafe(24), secrets.token_urlsafe(48)
        with Redirect(self._flow.redirect_port, state) as redirect:
            query = self._wishes | {
                "response_type": "code",
                "client_id": self._identity["client_id"],
                "redirect_uri": redirect.url,
                "state": state,
                "code_challenge": urlsafe_b64encode(sha256(verifier.encode()).digest()).decode().rstrip("="),
                "code_challenge_method": "S256",
            }
            show(str(httpx.URL(self._start_url).copy_merge_params(query)), None)
            answer = redirect.wait(_PATIENCE)
        if "code" not in answer:
            raise self._refusal(answer, {})
        proof = {"code": answer["code"], "code_verifier": verifier, "redirect_uri": redirect.url}
        return self._redeem(login, grant_type="authorization_code", **proof)

    def _redeem(self, login: Login, **grant: str) -> Login:
        asked = time.time()
        try:
            token = _Token.model_validate(self._post(self.token_url, grant))
        except ValidationError as error:
            raise AuthError(f"The OAuth server of {self._name} gave no token. {explain(error)}.") from None
        life = token.expires_in
        return login.model_copy(
            update={
                "key": token.access_token,
                "token_url": self.token_url,
                "refresh_token": token.refresh_token or login.refresh_token,
                "renew_at": asked + max(life - _EARLY, life / 2) if life else None,
                "expires": asked + life if life else None,
            }
        )

    def _post(self, url: str, form: dict[str, str]) -> dict[str, Any]:
        form = self._identity | form
        try:
            response = httpx.post(url, data=form, headers={"accept": "application/json"}, timeout=TIMEOUT)
        except httpx.HTTPError as error:
            raise TransientError(f"Cannot reach the OAuth server of {self._name}. {explain(error)}") from None
        try:
            answer = dict(response.json())
        except (ValueError, TypeError):
            answer = {"error": f"status {response.status_code}, and no JSON"}
        if response.status_code >= 500 or (response.status_code == 429 and answer.get("error") != "slow_down"):
            raise TransientError(f"The OAuth server of {self._name} answered {response.status_code}.")
        if answer.get("error") or not response.is_success:  # Some refuse with a 200.
            raise self._refusal(answer, form)
        return answer

    def _refusal(self, answer: Mapping[str, Any], sent: Mapping[str, str]) -> _Refusal:
        said = ": ".join(str(answer[key]) for key in ("error", "error_description") if answer.get(key))
        said = redact(said, (sent.get(key, "") for key in _SECRET_FIELDS))[:500].rstrip(".")
        refusal = _Refusal(f"The OAuth server of {self._name} refused: {said or 'it gave no reason'}.")
        refusal.code = answer.get("error", "")
        return refusal


def _is_private(text: str) -> bool:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return False
    return url.scheme == "https" or (url.scheme == "http" and url.host in ("localhost", "127.0.0.1", "::1"))
