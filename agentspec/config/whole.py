"""Defines a whole config, and the checks that span its entries."""

from collections.abc import Iterator
from typing import Annotated, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, ByteSize, Field

from agentspec.config.clients import ClientSettings
from agentspec.config.models import LocalModelSettings, RemoteModelSettings, Settings
from agentspec.config.policies import (
    CascadeSettings,
    DraftingSettings,
    ForkSettings,
    PolicySettings,
    PoolSettings,
    ReviewSettings,
)
from agentspec.config.tools import McpServerSettings, PrefetchSettings
from agentspec.core.effects.paths import is_absolute
from agentspec.core.errors import suggestion

Key = tuple[str | int, ...]
Problem = tuple[Key, str]

DROPPED_CHECK = (
    'it has "safeguards" under drop, so Anthropic checks none of its calls, and Claude Code in auto mode refuses most '
    "shell commands. Remove it: drafts work without that."
)

_Entry = LocalModelSettings | RemoteModelSettings | CascadeSettings | ReviewSettings | ForkSettings | PoolSettings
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
    """Names the entry that answers when a model name matches no other. Without it, such a request gets a 404."""
    redis_url: Annotated[str, AfterValidator(_redis_address)] | None = None
    """Keeps state in Redis, at a `redis://`, `rediss://` or `unix://` address. It may be any node of a cluster."""
    state_dir: str = "~/.cache/agentspec"
    """This folder holds the [state](state.md) unless Redis does. It always holds a local model's packed weights and
    KV."""
    state_days: float = Field(default=30, gt=0, le=36_500)
    """State expires this many days after its last use."""
    state_size: ByteSize = Field(default=ByteSize(10**9), gt=0)
    """Limits the size of the state, apart from weights and KV."""
    kv_disk_size: ByteSize | None = Field(default=None, ge=0)
    """Limits the [KV cache](local-models.md#kv-after-an-eviction-or-a-restart) that local models keep under
    `state_dir`. 0 keeps none. By default it is 10 GB, and models on the [GPU runner](gpu.md#memory) keep none."""
    kv_redis_size: ByteSize = Field(default=ByteSize(10**9), ge=0)
    """Limits the KV cache that they keep in Redis, if `redis_url` is set. 0 keeps none."""
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    """Holds a table for each entry, with its `kind`."""
    prefetch: PrefetchSettings = Field(default_factory=PrefetchSettings)
    """Holds the settings for [starting tools early](#prefetch)."""
    mcp: dict[str, McpServerSettings] = Field(default_factory=dict)
    """Holds a table for each [MCP server](#mcp-servers)."""
    clients: dict[str, ClientSettings] = Field(default_factory=dict)
    """Holds a table for each [named client](production.md#daily-budgets), with `api_key_env` and `daily_budget`."""

    def model_behind(self, name: str) -> LocalModelSettings | RemoteModelSettings:
        """Return the entry if it is a model. For a policy, return the model that has the last word in it."""
        entry = self.models[name]
        if isinstance(entry, LocalModelSettings | RemoteModelSettings):
            return entry
        return self.model_behind(entry.principal)

    def pooled_entries(self, name: str) -> list[str]:
        """Return the entries that may answer for a pool, through any pools within it. Any other entry gives itself."""
        entry = self.models[name]
        if not isinstance(entry, PoolSettings):
            return [name]
        return [inner for member in entry.named_entries.values() for inner in self.pooled_entries(member)]

    def entries_dropping_safeguards(self) -> list[str]:
        """Return the entries whose `drop` turns Anthropic's check of calls off. A weak model is never sent it."""
        drafting = [entry for entry in self.models.values() if isinstance(entry, DraftingSettings)]
        weak = {name for entry in drafting for name in self.pooled_entries(entry.weak)}
        remote = {name: entry for name, entry in self.models.items() if isinstance(entry, RemoteModelSettings)}
        dropping = [name for name, entry in remote.items() if entry.kind == "anthropic" and "safeguards" in entry.drop]
        return [name for name in dropping if name not in weak]

    def is_local(self, name: str) -> bool:
        """Say whether the entry is a local model, or a fork or a pool of nothing else."""
        entry = self.models[name]
        if isinstance(entry, ForkSettings | PoolSettings):
            return all(map(self.is_local, entry.named_entries.values()))
        return isinstance(entry, LocalModelSettings)


def cross_check(config: Config) -> list[Problem]:
    """Find the problems that show only when entries are compared with each other."""
    policies: dict[str, PolicySettings] = {
        name: one for name, one in config.models.items() if isinstance(one, PolicySettings)
    }
    # Each check relies on the ones before it having passed.
    problems = list(_unknown_names(config, policies))
    if not problems:
        problems = list(_cycles(policies))
    if not problems:
        for name, entry in policies.items():
            problems.extend(_check_policy(config, name, entry))
    return problems


def _unknown_names(config: Config, policies: dict[str, PolicySettings]) -> Iterator[Problem]:
    references: dict[Key, str | None] = {}
    if config.models:  # otherwise the command line may still add the default entry
        references[("default",)] = config.default
    references["prefetch", "weak"] = config.prefetch.weak
    for name, entry in policies.items():
        for role, member in entry.named_entries.items():
            references["models", name, role] = member

    for key, target in references.items():
        if target is not None and target not in config.models:
            hint = suggestion(target, list(config.models))
            yield _without_index(key), f"{key[-1]} is {target!r}, which is not under [models]. {hint}"


def _cycles(policies: dict[str, PolicySettings]) -> Iterator[Problem]:
    for name, entry in policies.items():
        for role, member in entry.named_entries.items():
            if name in _reachable_from(member, policies):
                yield _without_index(("models", name, role)), f"{role} is {member!r}, which leads back to {name!r}."


def _without_index(key: Key) -> Key:
    """Return the key of the setting itself, where the key names an item of a list, such as `members[1]`."""
    return (*key[:-1], str(key[-1]).partition("[")[0])


def _reachable_from(start: str, policies: dict[str, PolicySettings]) -> list[str]:
    names = [start]
    for name in names:  # the list grows as it is walked
        if name in policies:
            unseen = [member for member in policies[name].named_entries.values() if member not in names]
            names.extend(unseen)
    return names


def _check_policy(config: Config, name: str, entry: PolicySettings) -> Iterator[Problem]:
    if isinstance(entry, ForkSettings):
        for forked in config.pooled_entries(entry.model):
            problem = _obstacle_to_forking(config.models[forked])
            if problem:
                yield ("models", name, "model"), f"{forked!r} cannot be forked: {problem}."
    elif isinstance(entry, DraftingSettings) and entry.judge == "score" and not config.is_local(entry.strong):
        yield ("models", name, "judge"), f'judge = "score" needs a local strong model, and {entry.strong!r} is not one.'
    if isinstance(entry, ReviewSettings) and entry.workspace is not None and not is_absolute(entry.workspace):
        yield ("models", name, "workspace"), "workspace must be a whole path from /, as the agent's machine has it."


def _obstacle_to_forking(entry: Settings) -> str | None:
    """Say why the entry cannot be forked, or return None if it can be."""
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
