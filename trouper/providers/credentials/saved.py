"""A login as the source of a key. Its OAuth token is refreshed once, however many processes need it."""

import math
import time
from collections.abc import Mapping

from trouper.errors import AuthError
from trouper.providers.credentials import logins
from trouper.providers.credentials.keys import KEPT_FOR, Lease
from trouper.providers.credentials.logins import Login
from trouper.providers.credentials.oauth import Client
from trouper.providers.tables import Provider


class Saved:
    def __init__(self, provider: Provider, origin: str, variables: Mapping[str, str], needs_key: bool) -> None:
        self._name, self._account = provider.name, provider.account
        self._origin = origin
        self._needs_key = needs_key
        self._client = Client(provider, variables) if provider.oauth else None
        self.secrets = self._client.secrets if self._client else ()

    def lease_of(self, login: Login | None) -> Lease:
        """Its key is empty if the login is for another server."""
        soon = time.time() + KEPT_FOR
        if not login or login.origin not in (None, self._origin):
            return Lease("", soon)
        renew_at, expires = min(login.renew_at or soon, soon), login.expires or math.inf
        return Lease(login.key, renew_at, expires, (login.refresh_token,), is_token=bool(login.token_url))

    def fetch(self, refused: Lease | None) -> Lease:
        login = logins.read().get(self._account)
        if self._is_due(login, refused):
            with logins.editing() as saved:
                login = saved.get(self._account)
                if login and self._is_due(login, refused):  # Or another process has just refreshed it.
                    login = saved[self._account] = self._refreshed(login)
        lease = self.lease_of(login)
        if self._needs_key and not lease.key:
            raise AuthError(f"There is no login for {self._origin} any more. Run `trouper login {self._name}`.")
        return lease

    def _is_due(self, login: Login | None, refused: Lease | None) -> bool:
        if not (login and login.token_url and self.lease_of(login).key):
            return False
        due = login.renew_at if login.refresh_token else login.expires
        return time.time() >= (due or math.inf) or bool(refused and refused.key == login.key)

    def _refreshed(self, login: Login) -> Login:
        if not (login.refresh_token and self._client and self._client.token_url == login.token_url):
            raise AuthError(f"The login has expired, and cannot be refreshed. Run `trouper login {self._name}`.")
        return self._client.refresh(login)
