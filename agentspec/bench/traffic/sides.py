"""Which entries a replay compares, and what asking them is likely to cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from agentspec.adapters.wire import chat
from agentspec.bench.episodes import Episode
from agentspec.config import Config, DraftingSettings, LocalModelSettings, PolicySettings, RemoteModelSettings
from agentspec.core.addresses import is_loopback
from agentspec.core.catalog import entry_for
from agentspec.core.errors import SetupError, suggestion
from agentspec.core.estimate import estimate_tokens
from agentspec.core.events import Usage
from agentspec.core.jsontext import Json
from agentspec.core.request import Request
from agentspec.telemetry.prices import cost_of

TRIED = "agentspec"
ALONE = "baseline"
_PLAIN = " without reuse or drafts"


@dataclass(frozen=True, slots=True)
class ReplayComparison:
    episode: Episode
    model: str
    """The name in its requests."""
    entries: dict[str, str]
    """By side."""

    def request(self, messages: list[Json], **settings: object) -> Request:
        tools = {"tools": self.episode.tools} if self.episode.tools else {}
        return chat.CODEC.read_request({"model": self.model, "messages": messages} | tools | settings)


@dataclass(frozen=True, slots=True)
class SpendEstimate:
    """US dollars."""

    likely: float
    uncached: float
    unpriced: set[str]
    hosts: set[str]
    """Those that may charge."""


def matched(config: Config, episodes: list[Episode], model: str | None, against: str | None) -> list[ReplayComparison]:
    matches = []
    for episode in episodes:
        asked = model or episode.model or config.default or (len(config.models) == 1 and next(iter(config.models)))
        if not asked:
            raise SetupError(f"The episodes name no model. Pass --model with one of: {', '.join(config.models)}.")
        tried = _named(config, asked, "--model") if model else entry_for(asked, config.models, config.default)
        if tried is None:
            raise SetupError(f"The episodes ask for {asked!r}, which the config does not answer. Pass --model.")
        baseline = _named(config, against, "--against") if against else _alone(config, tried)
        entries = {TRIED: tried} | ({ALONE: baseline} if baseline != tried else {})
        matches.append(ReplayComparison(episode, episode.model or asked, entries))
    return matches


def config_for_replay(config: Config, matches: list[ReplayComparison]) -> Config:
    """Only the entries that are asked, live, and with no KV from earlier runs."""
    models = {}
    for name in (name for match in matches for side in match.entries.values() for name in _reached(config, side)):
        entry = config.models[name.removesuffix(_PLAIN)]
        changes = {"speculate": False, "prefix_cache": False} if name.endswith(_PLAIN) else {}
        models[name] = entry.model_copy(update={"mode": "live"} if isinstance(entry, DraftingSettings) else changes)
    return config.model_copy(update={"models": models, "default": None, "kv_disk_size": 0, "redis_url": None})


def likely_spend(config: Config, matches: list[ReplayComparison]) -> SpendEstimate:
    """As if every model under an entry wrote every recorded reply."""
    totals = [0.0, 0.0]
    unpriced = set[str]()
    hosts = set[str]()
    for match in matches:
        names = [name for side in match.entries.values() for name in set(_reached(config, side))]
        remote = [
            entry
            for name in names
            if isinstance(entry := config.models[name], RemoteModelSettings) and _may_charge(entry)
        ]
        for usages in _usages(match) if remote else ():
            for entry in remote:
                hosts.add(urlsplit(entry.url).netloc.rpartition("@")[2])
                for at, usage in enumerate(usages):
                    if (cost := cost_of(usage, entry, entry.model or match.model)) is None:
                        unpriced.add(entry.model or match.model)
                    totals[at] += cost or 0
    return SpendEstimate(totals[0], totals[1], unpriced, hosts)


def _usages(match: ReplayComparison) -> Iterator[tuple[Usage, Usage]]:
    """Of each turn, with a provider's cache and without."""
    cached = 0
    prompt = estimate_tokens(match.request(match.episode.opening))
    for step in match.episode.steps:
        written, *results = (_tokens(match.model, message) for message in (step.reply, *step.then))
        yield Usage(prompt, written, cached, prompt - cached), Usage(prompt, written)
        cached = prompt
        prompt = prompt + written + sum(results)


def _tokens(model: str, message: Json) -> int:
    return estimate_tokens(chat.CODEC.read_request({"model": model, "messages": [message]}))


def _may_charge(entry: RemoteModelSettings) -> bool:
    """A server on this machine may be a gateway to one that does, so only its lack of a key and a price clears it."""
    if entry.price is not None:
        return bool(entry.price.input or entry.price.output)
    return not is_loopback(urlsplit(entry.url).hostname or "") or entry.api_key_env is not None


def _named(config: Config, name: str, flag: str) -> str:
    if name not in config.models:
        raise SetupError(f"{flag} is {name!r}, which is not under [models]. {suggestion(name, list(config.models))}")
    return name


def _alone(config: Config, name: str) -> str:
    if isinstance(entry := config.models[name], LocalModelSettings):
        return name + _PLAIN
    while isinstance(entry, PolicySettings):
        entry = config.models[name := entry.principal]
    return name


def _reached(config: Config, name: str) -> Iterator[str]:
    yield name
    if isinstance(entry := config.models.get(name), PolicySettings):
        for member in entry.members.values():
            yield from _reached(config, member)
