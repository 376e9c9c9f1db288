"""Keys from Vault's key-value engines."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trouper.errors import AuthError, TransientError, UsageError, explain
from trouper.providers.credentials.keys import TIMEOUT, Lease, from_store, is_sendable, redact, require

_TOKEN_FILE = "~/.vault-token"


@dataclass(frozen=True, repr=False)
class Secret:
    path: str
    field: str | None
    address: str
    token: str
    namespace: str | None
    authority: str | None
    certificate: tuple[str, str | None] | None

    @property
    def secrets(self) -> tuple[str, ...]:
        return (self.token,)

    def fetch(self, refused: Lease | None) -> Lease:
        import hvac.exceptions

        # The file is read each time, since Vault's agent renews it.
        token, what = self.token or Path(_TOKEN_FILE).expanduser().read_text().strip(), f"{self.path} in Vault"
        if not is_sendable(token):
            raise AuthError("Vault's token holds a line break or a foreign character. Copy it again.")
        client = hvac.Client(self.address, token, self.certificate, self.authority, TIMEOUT, namespace=self.namespace)
        try:
            found = self._read(client)
        except (hvac.exceptions.Forbidden, hvac.exceptions.Unauthorized):
            raise AuthError(f"Reading {what} is denied. Check VAULT_TOKEN and its policy.") from None
        except (hvac.exceptions.VaultError, OSError) as error:
            kind = AuthError if isinstance(error, hvac.exceptions.InvalidRequest) else TransientError
            raise kind(f"Cannot read {what}. {redact(explain(error), [token])}") from None
        finally:
            client.adapter.close()
        if not isinstance(found, dict):
            raise AuthError(f"There is no {what}. Check the path and VAULT_ADDR.")
        data = found["data"]
        return from_store(data["data"] if data.keys() == {"data", "metadata"} else data, self.field, what)

    def _read(self, client: Any) -> Any:
        """Version 2 of the engine has "data" after its mount, which people leave out, as `vault kv get` lets them."""
        import hvac.exceptions

        mount, _, rest = self.path.partition("/")
        try:
            return client.read(f"{mount}/data/{rest}") or _or_none(client, self.path)
        except hvac.exceptions.Forbidden:
            return client.read(self.path)


def _or_none(client: Any, path: str) -> Any:
    """A policy for version 2 forbids this path, and the secret is merely missing."""
    import hvac.exceptions

    with suppress(hvac.exceptions.Forbidden):
        return client.read(path)


def secret(path: str, field: str | None, variables: Mapping[str, str], place: str) -> Secret:
    require("hvac", "vault", place)
    address, token, namespace, authority, certificate, key = (
        variables.get(f"VAULT_{name}", "").strip()
        for name in ("ADDR", "TOKEN", "NAMESPACE", "CACERT", "CLIENT_CERT", "CLIENT_KEY")
    )
    if not address.startswith(("http://", "https://")):
        raise UsageError(f"{place} is in Vault. Set VAULT_ADDR to its address, as https://HOST:8200.")
    if not (token or Path(_TOKEN_FILE).expanduser().is_file()):
        raise UsageError(f"{place} is in Vault. Set VAULT_TOKEN, or run `vault login`.")
    pair = (certificate, key or None) if certificate else None
    return Secret(path.strip("/"), field, address, token, namespace or None, authority or None, pair)
