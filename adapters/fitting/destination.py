"""Describes the rules of the model that a request is going to."""

from dataclasses import dataclass

from agentspec.adapters.fitting.families import profile_of, provider_at
from agentspec.adapters.wire import extensions
from agentspec.adapters.wire.profile import ModelProfile
from agentspec.adapters.wire.servers import server_of
from agentspec.config.models import ServerName
from agentspec.core.request import Request

_CALL_IDS = {"messages": r"[a-zA-Z0-9_-]+", "responses": r"\S{1,64}", "local": r".+"}


@dataclass(frozen=True, slots=True)
class UpstreamModelProfile:
    """The protocol, address and missing features of one configured model."""

    name: str
    """The name of the model's entry in the config."""
    protocol: str
    lacks: frozenset[str]
    address: str = ""
    model: str | None = None
    """None stands for the name that the client used."""
    drop: frozenset[str] = frozenset()
    server: ServerName | None = None
    family: str | None = None
    provider: str | None = None

    def profile(self, request: Request) -> ModelProfile:
        """Return what the model accepts. A local model has no provider to refuse anything."""
        if self.protocol == "local":
            return ModelProfile()
        return profile_of(self._known_as(request), self.server or self.provider or provider_at(self.address))

    def lacks_for(self, request: Request) -> frozenset[str]:
        """Return the features that the protocol cannot express, or that this model's provider would refuse."""
        if self.protocol != "chat":
            return self.lacks
        lacks = self.lacks
        if server_of(self.server, self.address, self._known_as(request), self.provider) == "provider":
            lacks |= extensions.FIELDS
        if not self.profile(request).output_schemas:
            lacks |= {"json_schema"}
        return lacks

    def translates(self, request: Request) -> bool:
        """Return whether the request came in another protocol than this model's."""
        return request.raw(self.protocol) is None

    def issuer(self, request: Request) -> str:
        """Return the name under which this model's reasoning is recorded."""
        return f"{self.protocol} {self.address} {self.model or request.model}"

    def call_id_pattern(self, request: Request) -> str:
        return _CALL_IDS.get(self.protocol) or self.profile(request).call_id

    def _known_as(self, request: Request) -> str:
        return self.family or self.model or request.model
