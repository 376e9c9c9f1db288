"""Whether a provider has all that a request needs. Nothing is called, and no key is shown."""

from dataclasses import dataclass

from trouper.errors import UsageError
from trouper.providers.addresses import origin
from trouper.providers.endpoint import Endpoint
from trouper.providers.tables import Provider


@dataclass(frozen=True, slots=True)
class Readiness:
    provider: str
    protocol: str
    ready: bool
    source: str | None = None
    address: str | None = None
    problem: str | None = None

    def __str__(self) -> str:
        return self.problem or f"{self.source}, at {self.address}"


def readiness(provider: Provider) -> Readiness:
    try:
        endpoint = Endpoint(provider, "", None, None, {})
    except UsageError as error:
        return Readiness(provider.name, provider.protocol, ready=False, problem=str(error))
    return Readiness(provider.name, provider.protocol, True, endpoint.source, origin(endpoint.url))
