"""A whole config, and the checks that span its entries."""

from collections.abc import Iterator
from typing import Annotated, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, ByteSize, Field

from agentspec.config.models import LocalModelSettings, RemoteModelSettings, Settings
from agentspec.config.policies import CascadeSettings, DraftingSettings, ForkSettings, PolicySettings, ReviewSettings
from agentspec.config.tools import McpServerSettings, PrefetchSettings
from agentspec.core.effects.paths import is_absolute
from agentspec.core.errors import suggestion

Key = tuple[str | int, ...]
Problem = tuple[Key, str]

_Entry = LocalModelSettings | RemoteModelSettings | CascadeSettings | ReviewSettings | ForkSettings
ModelSettings = Annotated[_Entry, Field(discriminator="kind")]
KINDS: dict[str, type[Settings]] = {
    kind: one for one in get_args(_Entry) for kind in get_args(one.model_fields["kind"].annotation)
}


def _redis_address(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("redis", "rediss", "unix") or parts.port == 0:
        raise ValueError("it must be a URL that begins with redis://, rediss:// or unix://")
    return value


class Config(Settings):
    default: str | None = None
    """The entry that answers names matching nothing. Without it they get a 404."""
    redis_url: Annotated[str, AfterValidator(_redis_address)] | None = None
    """Keep state in Redis: `redis://`, `rediss://` or `unix://`."""
    state_dir: str = "~/.cache/agentspec"
    """Where [state](state.md) is kept without Redis, and a local model's packed weights and KV always."""
    state_days: float = Field(default=30, gt=0, le=36_500)
    """How long state lives after its last use."""
    state_size: ByteSize = Field(default=ByteSize(10**9), gt=0)
    """The most state that is kept, apart from weights and KV."""
    kv_disk_size: ByteSize = Field(default=ByteSize(10**10), ge=0)
    """The most [KV](local-models.md#kv-after-an-eviction-or-a-restart) that local models keep under `state_dir`. 0
    keeps none."""
    kv_redis_size: ByteSize = Field(default=ByteSize(10**9), ge=0)
    """The same in Redis, if `redis_url` is set."""
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    """A table for each entry, with its `kind`."""
    prefetch: PrefetchSettings = Field(default_factory=PrefetchSettings)
    """The table [below](#prefetch)."""
    mcp: dict[str, McpServerSettings] = Field(default_factory=dict)
    """A table for each [MCP server](#mcp-servers)."""

    def model_behind(self, name: str) -> LocalModelSettings | RemoteModelSettings:
        """The entry itself, or the model that has the last word in it."""
        entry = self.models[name]
        return (
            entry if isinstance(entry, LocalModelSettings | RemoteModelSettings) else self.model_behind(entry.principal)
        )

    def is_local(self, name: str) -> bool:
        entry = self.models[name]
        return isinstance(self.models[entry.model] if isinstance(entry, ForkSettings) else entry, LocalModelSettings)


def cross_check(config: Config) -> list[Problem]:
    policies: dict[str, PolicySettings] = {
        name: one for name, one in config.models.items() if isinstance(one, PolicySettings)
    }
    named: dict[Key, str | None] = {("default",): config.default, ("prefetch", "weak"): config.prefetch.weak}
    named |= {("models", name, role): one for name, entry in policies.items() for role, one in entry.members.items()}
    problems = [
        (key, f"{key[-1]} is {name!r}, which is not under [models]. {suggestion(name, list(config.models))}")
        for key, name in named.items()
        if (config.models or key != ("default",)) and name is not None and name not in config.models
    ]
    problems = problems or [
        (("models", name, role), f"{role} is {member!r}, which leads back to {name!r}.")
        for name, entry in policies.items()
        for role, member in entry.members.items()
        if name in _reached(member, policies)
    ]
    return problems or [problem for name, entry in policies.items() for problem in _check_policy(config, name, entry)]


def _reached(start: str, policies: dict[str, PolicySettings]) -> list[str]:
    names = [start]
    for name in names:
        names += [one for one in policies[name].members.values() if one not in names] if name in policies else []
    return names


def _check_policy(config: Config, name: str, entry: PolicySettings) -> Iterator[Problem]:
    if isinstance(entry, ForkSettings):
        if problem := _obstacle_to_forking(config.models[entry.model]):
            yield ("models", name, "model"), f"{entry.model!r} cannot be forked: {problem}."
    elif isinstance(entry, DraftingSettings) and entry.judge == "score" and not config.is_local(entry.strong):
        yield ("models", name, "judge"), f'judge = "score" needs a local strong model, and {entry.strong!r} is not one.'
    if isinstance(entry, ReviewSettings) and entry.workspace is not None and not is_absolute(entry.workspace):
        yield ("models", name, "workspace"), "workspace must be a whole path from /, as the agent's machine has it."


def _obstacle_to_forking(entry: Settings) -> str | None:
    if isinstance(entry, LocalModelSettings):
        return None if entry.prefix_cache else "a probe shares the reply's KV, which needs prefix_cache"
    if (
        isinstance(entry, RemoteModelSettings)
        and entry.kind == "openai"
        and urlsplit(entry.url).hostname != "api.openai.com"
    ):
        return None
    return (
        "it must continue an assistant turn and give log probabilities, "
        'as a local model does, or vLLM, SGLang or llama.cpp under kind = "openai"'
    )
