"""Settings: from arguments, then the environment and `.env`, then the project's `trouper.toml`, then the user's."""

import tomllib
from pathlib import Path
from typing import Any, Self

from platformdirs import user_config_path
from pydantic import BaseModel, Field, ValidationError

from trouper import environment
from trouper.actors.kernel.timing import Timing
from trouper.bus.address import check_name
from trouper.errors import UsageError, explain

_FILE = "trouper.toml"


class Settings(BaseModel, frozen=True, extra="forbid", str_strip_whitespace=True):
    url: str | None = Field(default=None, repr=False)
    token: str | None = Field(default=None, repr=False)
    namespace: str = "trouper"
    home: Path
    nats_server: Path | None = None
    concurrency: int = Field(default=100, ge=1)
    drain_timeout: float = Field(default=30, ge=0, allow_inf_nan=False)
    retention: str | None = None
    lease: float = Field(default=Timing().lease, ge=0.1, le=3600)
    grace: float = Field(default=Timing().grace, gt=0, allow_inf_nan=False)

    @property
    def timing(self) -> Timing:
        return Timing(self.lease, self.grace)

    @classmethod
    def load(cls, **given: object) -> Self:
        root, variables = environment.project_root(), environment.variables()
        found: dict[str, tuple[Any, str]] = {"home": (root / ".trouper", "")}
        for file in (user_config_path("trouper") / _FILE, root / _FILE):
            found |= {key: (value, f"`{key}` in {file}") for key, value in _read(file).items()}
        found |= {key: (variables[name], name) for key, name in VARIABLES.items() if name in variables}
        found |= {key: (value, f"`{key}`") for key, value in given.items() if value is not None}
        try:
            settings = cls.model_validate({key: value for key, (value, _) in found.items()})
        except ValidationError as error:
            problem = error.errors()[0]
            unknown = problem["type"] == "extra_forbidden"
            why = f"The settings are {', '.join(cls.model_fields)}" if unknown else problem["msg"]
            raise UsageError(f"The setting {found[str(problem['loc'][0])][1]} is not valid. {why}.") from None
        check_name(settings.namespace, "namespace")
        return settings.model_copy(update={"home": root / settings.home.expanduser()})


VARIABLES = {key: f"TROUPER_{key.upper()}" for key in Settings.model_fields} | {
    "url": "NATS_URL",
    "token": "NATS_TOKEN",
}


def _read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {file}, which must be TOML in UTF-8. {explain(error)}") from None
