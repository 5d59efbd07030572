"""The settings in agentspec.toml. `make docs` copies their docstrings into docs/configuration.md."""

from agentspec.config.file import load_config
from agentspec.config.models import LocalModel, Price, RemoteModel
from agentspec.config.policies import CascadeModel, Composite, ForkModel, Policy, ReadRule, ReviewModel
from agentspec.config.tools import McpServer, PrefetchSettings
from agentspec.config.whole import Config

__all__ = [
    "CascadeModel",
    "Composite",
    "Config",
    "ForkModel",
    "LocalModel",
    "McpServer",
    "Policy",
    "PrefetchSettings",
    "Price",
    "ReadRule",
    "RemoteModel",
    "ReviewModel",
    "load_config",
]
