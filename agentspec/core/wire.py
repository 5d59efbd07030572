"""What a core object remembers of the wire that it came from."""

from dataclasses import field

from agentspec.core.jsontext import Json
from agentspec.core.value import value


@value
class WireJson:
    """An object as it was on the wire, kept so that a peer of the same protocol loses nothing."""

    protocol: str
    value: Json


@value
class FromWire:
    native: WireJson | None = field(default=None, compare=False, kw_only=True, repr=False)

    def raw(self, protocol: str) -> Json | None:
        """How it was written, if it came in this protocol."""
        return self.native.value if self.native and self.native.protocol == protocol else None
