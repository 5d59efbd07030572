"""A proxy that makes LLM agents faster and cheaper without changing them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentspec.adapters.frameworks.clients import wrap
    from agentspec.adapters.frameworks.decorator import accelerate
    from agentspec.adapters.frameworks.tools import tool
    from agentspec.core.errors import SetupError
else:

    def __getattr__(name: str) -> object:
        """Import a public name on first use, so that the command starts quickly."""
        if name not in _MODULES:
            raise AttributeError(f"module 'agentspec' has no attribute {name!r}")
        return getattr(import_module(f"agentspec.{_MODULES[name]}"), name)


__all__ = ["SetupError", "accelerate", "tool", "wrap"]

_MODULES = {
    "SetupError": "core.errors",
    "accelerate": "adapters.frameworks.decorator",
    "tool": "adapters.frameworks.tools",
    "wrap": "adapters.frameworks.clients",
}
