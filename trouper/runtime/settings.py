"""Settings: from arguments, then the environment and `.env`, then the project's `trouper.toml`, then the user's."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self, TypedDict

from pydantic import BaseModel, Field, ValidationError, field_validator

from trouper import environment
from trouper.actors.kernel.timing import Timing
from trouper.bus.access import Access
from trouper.bus.address import check_name
from trouper.errors import UsageError
from trouper.providers.config import SECTIONS

EMBEDDED = "embedded"  # As a URL, it means the project's own broker, whatever a weaker setting says.
Urls = str | Sequence[str]
_ACCESS = ("url", "token", "user", "password", "creds", "ca", "cert", "key")
_PATHS = ("creds", "ca", "cert", "key", "nats_server")
_RIVALS = {"token": ("user", "password"), "user": ("token",)}


class BrokerOptions(TypedDict, total=False):
    """What `connect` and `Worker` take besides a URL. Each overrides the setting of its name."""

    token: str | None
    user: str | None
    password: str | None
    creds: str | Path | None
    ca: str | Path | None
    cert: str | Path | None
    key: str | Path | None
    namespace: str | None
    replicas: int | None


class _Found(NamedTuple):
    value: object
    place: str
    folder: Path  # Where it starts from, if it is a relative path.


class Settings(BaseModel, frozen=True, extra="forbid", str_strip_whitespace=True):
    url: str | None = Field(default=None, repr=False)
    token: str | None = Field(default=None, repr=False)
    user: str | None = Field(default=None, repr=False)
    password: str | None = Field(default=None, repr=False)
    creds: Path | None = Field(default=None, repr=False)  # By mistake, it may be the file's contents.
    ca: Path | None = None
    cert: Path | None = Field(default=None, repr=False)
    key: Path | None = Field(default=None, repr=False)
    namespace: str = "trouper"
    replicas: int | None = Field(default=None, ge=1, le=5)
    retention: str | None = None
    home: Path
    nats_server: Path | None = None
    concurrency: int = Field(default=100, ge=1)
    drain_timeout: float = Field(default=30, ge=0, allow_inf_nan=False)
    lease: float = Field(default=Timing().lease, ge=0.1, le=3600)
    grace: float = Field(default=Timing().grace, gt=0, allow_inf_nan=False)

    @field_validator("url", mode="before")
    @classmethod
    def _join(cls, urls: object) -> object:
        if isinstance(urls, list | tuple) and urls and all(isinstance(each, str) for each in urls):
            return ",".join(urls)
        return urls

    @property
    def access(self) -> Access | None:
        """None for the embedded broker, which has its own."""
        return Access(**{key: getattr(self, key) for key in _ACCESS}) if self.url and self.url != EMBEDDED else None

    @property
    def timing(self) -> Timing:
        return Timing(self.lease, self.grace)

    @classmethod
    def load(cls, **given: object) -> Self:
        root, variables, here = environment.project_root(), environment.variables(), Path.cwd()
        layers = [
            *map(_read, environment.config_files()),
            {key: _Found(variables[name], name, here) for key, name in VARIABLES.items() if name in variables},
            {key: _Found(value, f"`{key}`", here) for key, value in given.items() if value is not None},
        ]
        found = {"home": _Found(root / ".trouper", "", root)}
        for layer in layers:
            beaten = {rival for key in layer for rival in _RIVALS.get(key, ())}
            found = {key: each for key, each in found.items() if key not in beaten} | layer
        try:
            settings = cls.model_validate({key: each.value for key, each in found.items()})
        except ValidationError as error:
            problem = error.errors()[0]
            unknown = problem["type"] == "extra_forbidden"
            known = [*cls.model_fields, *(f"[{each}]" for each in SECTIONS)]
            why = f"The settings are {', '.join(known)}" if unknown else problem["msg"]
            raise UsageError(f"The setting {found[str(problem['loc'][0])].place} is not valid. {why}.") from None
        check_name(settings.namespace, "namespace")
        folders = {key: found[key].folder for key in _PATHS if key in found} | {"home": root}
        # Unlike Path's, this `expanduser` does not raise for an unknown user.
        paths = {key: folder / os.path.expanduser(getattr(settings, key)) for key, folder in folders.items()}  # noqa: PTH111
        return settings.model_copy(update=paths)


VARIABLES = {key: f"{'NATS' if key in _ACCESS else 'TROUPER'}_{key.upper()}" for key in Settings.model_fields}


def _read(file: environment.ConfigFile) -> dict[str, _Found]:
    own = {key: value for key, value in file.parse().items() if key not in SECTIONS}
    return {key: _Found(value, f"`{key}` in {file.path}", file.path.parent) for key, value in own.items()}
