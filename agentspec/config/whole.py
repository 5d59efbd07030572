"""A whole config, and the checks that span its entries."""

from collections.abc import Iterator
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, ByteSize, Field

from agentspec.config.models import LocalModel, RemoteModel, Settings
from agentspec.config.policies import CascadeModel, ForkModel, Policy, ReviewModel
from agentspec.config.tools import McpServer, PrefetchSettings
from agentspec.core.effects.paths import is_absolute
from agentspec.core.errors import suggestion

Key = tuple[str | int, ...]
Problem = tuple[Key, str]

KINDS: dict[str, type[Settings]] = {
    "local": LocalModel,
    "openai": RemoteModel,
    "responses": RemoteModel,
    "anthropic": RemoteModel,
    "cascade": CascadeModel,
    "review": ReviewModel,
    "fork": ForkModel,
}
ModelSettings = Annotated[
    LocalModel | RemoteModel | CascadeModel | ReviewModel | ForkModel, Field(discriminator="kind")
]


def _redis_address(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("redis", "rediss", "unix") or parts.port == 0:
        raise ValueError("it must be a URL that begins with redis://, rediss:// or unix://")
    return value


class Config(Settings):
    default: str | None = None
    redis_url: Annotated[str, AfterValidator(_redis_address)] | None = None
    state_dir: str = "~/.cache/agentspec"
    state_days: float = Field(default=30, gt=0, le=36_500)
    state_size: ByteSize = Field(default=ByteSize(10**9), gt=0)
    kv_disk_size: ByteSize = Field(default=ByteSize(10**10), ge=0)
    kv_redis_size: ByteSize = Field(default=ByteSize(10**9), ge=0)
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    prefetch: PrefetchSettings = Field(default_factory=PrefetchSettings)
    mcp: dict[str, McpServer] = Field(default_factory=dict)

    def model_behind(self, name: str) -> LocalModel | RemoteModel:
        """The entry itself, or the model that has the last word in it."""
        if isinstance(entry := self.models[name], ForkModel):
            return self.model_behind(entry.model)
        return self.model_behind(entry.strong) if isinstance(entry, Policy) else entry

    def is_local(self, name: str) -> bool:
        entry = self.models[name]
        return isinstance(self.models[entry.model] if isinstance(entry, ForkModel) else entry, LocalModel)


def cross_check(config: Config) -> list[Problem]:
    policies = {name: entry for name, entry in config.models.items() if isinstance(entry, Policy | ForkModel)}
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


def _reached(start: str, policies: dict[str, CascadeModel | ReviewModel | ForkModel]) -> list[str]:
    names = [start]
    for name in names:
        names += [one for one in policies[name].members.values() if one not in names] if name in policies else []
    return names


def _check_policy(config: Config, name: str, entry: Policy | ForkModel) -> Iterator[Problem]:
    if isinstance(entry, ForkModel):
        if problem := _obstacle_to_forking(config.models[entry.model]):
            yield ("models", name, "model"), f"{entry.model!r} cannot be forked: {problem}."
    elif entry.judge == "score" and not config.is_local(entry.strong):
        yield ("models", name, "judge"), f'judge = "score" needs a local strong model, and {entry.strong!r} is not one.'
    if isinstance(entry, ReviewModel) and entry.workspace is not None and not is_absolute(entry.workspace):
        yield ("models", name, "workspace"), "workspace must be a whole path from /, as the agent's machine has it."


def _obstacle_to_forking(entry: Settings) -> str | None:
    if isinstance(entry, LocalModel):
        return None if entry.prefix_cache else "a probe shares the reply's KV, which needs prefix_cache"
    if isinstance(entry, RemoteModel) and entry.kind == "openai" and urlsplit(entry.url).hostname != "api.openai.com":
        return None
    return (
        "it must continue an assistant turn and give log probabilities, "
        'as a local model does, or vLLM, SGLang or llama.cpp under kind = "openai"'
    )
