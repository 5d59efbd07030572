"""From a config's cascade, review and fork entries to backends."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from agentspec.config import CascadeSettings, Config, DraftingSettings, ForkSettings, ReviewSettings
from agentspec.core.backend import Backend
from agentspec.core.errors import SetupError
from agentspec.core.events import Usage
from agentspec.policies.cascade import CascadeRules, WithToolTurns
from agentspec.policies.fork import Fork
from agentspec.policies.review import ReviewRules
from agentspec.policies.rules import Rules
from agentspec.policies.speculation import Speculation
from agentspec.policies.work import PricedBackend
from agentspec.state.store import Store
from agentspec.telemetry.ledger import SavingsLedger
from agentspec.telemetry.prices import cost_of

log = logging.getLogger(__name__)


def check_policies(config: Config) -> None:
    """What can be known before any model loads."""
    for name, entry in config.models.items():
        if isinstance(entry, DraftingSettings):
            _check_prices(config, name, entry)
        inner = config.models.get(entry.tool_turns or "") if isinstance(entry, CascadeSettings) else None
        if (
            isinstance(entry, DraftingSettings)
            and isinstance(inner, DraftingSettings)
            and (entry.mode, inner.mode) == ("shadow", "live")
        ):
            log.warning("%r is in shadow mode, but its tool_turns entry has a mode of its own, which is live.", name)


class Builder:
    def __init__(self, config: Config, models: Mapping[str, Backend], store: Store) -> None:
        self.config = config
        self.store = store
        self.ledger = SavingsLedger(store)
        self.backends = dict(models)
        """Each comes after its members."""

    def backend(self, name: str) -> Backend:
        if name not in self.backends:
            entry = self.config.models[name]
            self.backends[name] = _BY_KIND[entry.kind](name, entry, self)
        return self.backends[name]

    def member(self, name: str) -> PricedBackend:
        keeps_books = isinstance(self.config.models[name], DraftingSettings)
        return PricedBackend(self.backend(name), self.config.model_behind(name), keeps_books)


def with_policies(config: Config, models: Mapping[str, Backend], store: Store) -> dict[str, Backend]:
    builder = Builder(config, models, store)
    for name in config.models:
        builder.backend(name)
    return builder.backends


def _fork(name: str, entry: ForkSettings, builder: Builder) -> Backend:
    return Fork(name, entry, builder.backend(entry.model), builder.store, builder.ledger)


def _review(name: str, entry: ReviewSettings, builder: Builder) -> Backend:
    return _speculation(name, entry, ReviewRules(entry), builder)


def _cascade(name: str, entry: CascadeSettings, builder: Builder) -> Backend:
    cascade = _speculation(name, entry, CascadeRules(entry), builder)
    tool_turns = entry.tool_turns or entry.strong
    return cascade if tool_turns == entry.strong else WithToolTurns(cascade, builder.backend(tool_turns))


def _speculation(name: str, entry: CascadeSettings | ReviewSettings, rules: Rules, builder: Builder) -> Speculation:
    # A model small enough to run here often passes a wrong draft when asked, and seldom when scored.
    usual_judge = "score" if builder.config.is_local(entry.strong) else "verdict"
    entry = entry.model_copy(update={"judge": entry.judge or usual_judge})
    weak = builder.member(entry.weak)
    strong = builder.member(entry.strong)
    return Speculation(name, entry, rules, weak, strong, builder.store, builder.ledger)


_BY_KIND: dict[str, Callable[[str, Any, Builder], Backend]] = {"fork": _fork, "review": _review, "cascade": _cascade}


def _check_prices(config: Config, name: str, entry: DraftingSettings) -> None:
    for member in (entry.weak, entry.strong):
        model = config.model_behind(member)
        # Without `model`, the name comes with each request.
        if entry.optimize == "cost" and model.model and cost_of(Usage(1), model, model.model) is None:
            raise SetupError(
                f'[models.{name}] has optimize = "cost", and the price of {model.model} is not known. '
                f"Give {member!r} one, in dollars for a million tokens: price = {{ input = 5, output = 25 }}"
            )
