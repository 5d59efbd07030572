"""Lets a core object keep the JSON that it was read from."""

from dataclasses import field

from agentspec.core.jsontext import Json
from agentspec.core.value import value


@value
class OriginalJson:
    """An object as it was on the wire, kept so that a peer of the same protocol loses nothing."""

    protocol: str
    value: Json


@value
class WithOriginalJson:
    """The base of the objects that keep, in `native`, the JSON that they were read from."""

    native: OriginalJson | None = field(default=None, compare=False, kw_only=True, repr=False)

    def raw(self, protocol: str) -> Json | None:
        """Return the JSON that this object was read from, if it came in this protocol."""
        if self.native and self.native.protocol == protocol:
            return self.native.value
        return None
