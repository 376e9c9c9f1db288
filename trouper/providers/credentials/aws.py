"""AWS's credential chain and its signatures, for Bedrock, and keys from Secrets Manager."""

import configparser
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from trouper.errors import AuthError, TransientError, UsageError, explain
from trouper.providers.credentials.keys import TIMEOUT, Lease, from_store, require
from trouper.providers.tables import Provider

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_ROLES = ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI")
_KEPT_FOR = 60  # botocore renews credentials ten minutes or more before they expire.

# At DEBUG, botocore logs session tokens and the bodies of responses.
_is_quiet = ContextVar("is_quiet", default=False)
for _name in ("auth", "endpoint", "parsers", "utils"):
    logging.getLogger(f"botocore.{_name}").addFilter(lambda _: not _is_quiet.get())


@contextmanager
def _quietly() -> Iterator[None]:
    before = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(before)


@dataclass(frozen=True, repr=False)
class Account:
    """What botocore would read from the environment, where it does not see `.env`."""

    region: str
    profile: str | None
    keys: tuple[str, ...]
    config_file: Path
    credentials_file: Path
    container_token: str

    @classmethod
    def of(cls, variables: Mapping[str, str], region: str) -> Self:
        whole = os.environ if os.environ.get(_KEYS[0]) else variables  # Parts of two sets of keys make none.
        return cls(
            region,
            variables.get("AWS_PROFILE") or variables.get("AWS_DEFAULT_PROFILE"),
            tuple(whole.get(name, "").strip() for name in _KEYS),
            Path(variables.get("AWS_CONFIG_FILE", "~/.aws/config")).expanduser(),
            Path(variables.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")).expanduser(),
            variables.get("AWS_CONTAINER_AUTHORIZATION_TOKEN", ""),
        )

    @property
    def secrets(self) -> tuple[str, ...]:
        return *self.keys, self.container_token

    def profile_settings(self) -> dict[str, str]:
        """Read without botocore, which a bearer token does not need."""
        parser, name = configparser.RawConfigParser(strict=False), self.profile or "default"
        for file in (self.config_file, self.credentials_file):
            try:
                parser.read(file, encoding="utf-8")
            except (configparser.Error, UnicodeError):
                raise UsageError(f"Cannot read {file}, which must be an INI file in UTF-8.") from None
        return {key: value for each in (f"profile {name}", name) if each in parser for key, value in parser.items(each)}

    def session(self) -> Any:
        import botocore.session

        session = botocore.session.Session(profile=self.profile)
        for name in ("region", "config_file", "credentials_file"):
            session.set_config_variable(name, str(getattr(self, name)))
        if self.keys[0]:
            session.set_credentials(*(each or None for each in self.keys))
        return session


def region_of(provider: Provider, variables: Mapping[str, str], host: str = "") -> str:
    if in_host := re.search(r"bedrock-runtime(?:-fips)?\.([a-z0-9-]+)\.", host):
        return in_host[1]
    return _region(provider.expanded("region", variables), variables, provider.name)


def _region(own: str, variables: Mapping[str, str], who: str) -> str:
    region = own or variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION")
    region = (region or Account.of(variables, "").profile_settings().get("region", "")).strip()
    if not re.fullmatch(r"[a-z]+(-[a-z0-9]+)+", region):
        raise UsageError(f"{who} needs a region, such as us-east-1. Set AWS_REGION, or `region` in your AWS profile.")
    return region


def chain_source(variables: Mapping[str, str], if_none: str) -> tuple[str, bool]:
    """Where the chain will probably find credentials, and whether there is any sign of them."""
    account = Account.of(variables, "")
    if account.keys[0] and not account.keys[1]:
        raise UsageError("AWS_ACCESS_KEY_ID is set without AWS_SECRET_ACCESS_KEY. Set both.")
    source = next((name for name in (_KEYS[0], *_ROLES) if name in variables), None)
    if not source and (account.profile or account.profile_settings().keys() - {"region", "output"}):
        source = f"the AWS profile {account.profile or 'default'}"
    if not source and variables.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise UsageError(f"{if_none} AWS credentials or AWS_PROFILE will do too.")
    require("botocore", "aws", "Signing with AWS credentials")
    return source or "the instance's AWS role, if it has one", bool(source)


@dataclass(repr=False, eq=False)
class Signer(Lease):
    signature: Any = None

    def sign(self, url: str, content: bytes) -> dict[str, str]:
        from botocore.awsrequest import AWSRequest

        request = AWSRequest("POST", url, data=content)
        with _quietly():
            self.signature.add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}


@dataclass(unsafe_hash=True, repr=False)
class Chain:
    account: Account
    _found: Any = field(default=None, compare=False)

    @property
    def secrets(self) -> tuple[str, ...]:
        return self.account.secrets

    def fetch(self, refused: Lease | None) -> Lease:
        from botocore.auth import SigV4Auth

        with _asking("AWS credentials"):
            if refused or not self._found:
                self._found = self.account.session().get_credentials()
            if not self._found:
                raise AuthError("No AWS credentials were found. Set AWS_PROFILE or AWS_BEARER_TOKEN_BEDROCK.")
            keys = self._found.get_frozen_credentials()
        until, others = time.time() + _KEPT_FOR, (keys.secret_key, keys.token or "")
        return Signer(keys.access_key, until, until, others, signature=SigV4Auth(keys, "bedrock", self.account.region))


@dataclass(frozen=True, repr=False)
class Secret:
    name: str
    field: str | None
    account: Account
    address: str | None

    @property
    def secrets(self) -> tuple[str, ...]:
        return self.account.secrets

    def fetch(self, refused: Lease | None) -> Lease:
        import boto3
        from botocore.config import Config

        what = f"{self.name} in AWS Secrets Manager"
        config = Config(connect_timeout=TIMEOUT, read_timeout=TIMEOUT, retries={"total_max_attempts": 1})
        with _asking(what):
            session = boto3.Session(botocore_session=self.account.session())
            with closing(session.client("secretsmanager", endpoint_url=self.address, config=config)) as client:
                found = client.get_secret_value(SecretId=self.name)
        return from_store(found.get("SecretString"), self.field, what)


def secret(name: str, field: str | None, variables: Mapping[str, str], place: str) -> Secret:
    require("boto3", "aws", place)
    in_arn = re.match("arn:[^:]+:secretsmanager:([^:]+):", name)
    account = Account.of(variables, _region(in_arn[1] if in_arn else "", variables, place))
    address = variables.get("AWS_ENDPOINT_URL_SECRETS_MANAGER") or variables.get("AWS_ENDPOINT_URL")
    return Secret(name, field, account, address)


@contextmanager
def _asking(what: str) -> Iterator[None]:
    from botocore import exceptions

    try:
        with _quietly():
            yield
    except exceptions.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        is_busy = status >= 500 or status == 429 or "Throttl" in error.response.get("Error", {}).get("Code", "")
        raise (TransientError if is_busy else AuthError)(f"Cannot get {what}. {error}") from None
    except exceptions.BotoCoreError as error:
        is_down = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
        is_down |= isinstance(error, exceptions.CredentialRetrievalError) and "container" in error.kwargs["provider"]
        raise (TransientError if is_down else AuthError)(f"Cannot get {what}. {explain(error)}") from None
