"""From a config's cascade, review and fork entries to backends."""

import logging
from collections.abc import Mapping

from agentspec.config import CascadeModel, Config, ForkModel, Policy, ReviewModel
from agentspec.core.backend import Backend
from agentspec.core.errors import SetupError
from agentspec.core.events import Usage
from agentspec.policies.cascade import CascadeRules, WithToolTurns
from agentspec.policies.fork import Fork
from agentspec.policies.review import ReviewRules
from agentspec.policies.speculation import Speculation
from agentspec.policies.work import Member
from agentspec.state.store import Store
from agentspec.telemetry.ledger import Ledger
from agentspec.telemetry.prices import cost_of

log = logging.getLogger(__name__)


def check_policies(config: Config) -> None:
    """What can be known before any model loads."""
    for name, entry in config.models.items():
        if isinstance(entry, Policy):
            _check_prices(config, name, entry)
        inner = config.models.get(entry.tool_turns or "") if isinstance(entry, CascadeModel) else None
        if isinstance(entry, Policy) and isinstance(inner, Policy) and (entry.mode, inner.mode) == ("shadow", "live"):
            log.warning("%r is in shadow mode, but its tool_turns entry has a mode of its own, which is live.", name)


def with_policies(config: Config, models: Mapping[str, Backend], store: Store) -> dict[str, Backend]:
    """Each comes after its members."""
    backends, ledger = dict(models), Ledger(store)

    def built(name: str) -> Backend:
        entry = config.models[name]
        if name not in backends and isinstance(entry, ForkModel):
            backends[name] = Fork(name, entry, built(entry.model), store, ledger)
        elif name not in backends and isinstance(entry, CascadeModel | ReviewModel):
            # A model small enough to run here often passes a wrong draft when asked, and seldom when scored.
            usual_judge = "score" if config.is_local(entry.strong) else "verdict"
            entry = entry.model_copy(update={"judge": entry.judge or usual_judge})
            weak, strong = (
                Member(built(one), config.model_behind(one), isinstance(config.models[one], Policy))
                for one in (entry.weak, entry.strong)
            )
            rules = CascadeRules(entry) if isinstance(entry, CascadeModel) else ReviewRules(entry)
            policy = Speculation(name, entry, rules, weak, strong, store, ledger)
            tool_turns = entry.members.get("tool_turns", entry.strong)
            backends[name] = policy if tool_turns == entry.strong else WithToolTurns(policy, built(tool_turns))
        return backends[name]

    for name in config.models:
        built(name)
    return backends


def _check_prices(config: Config, name: str, entry: Policy) -> None:
    for member in (entry.weak, entry.strong):
        model = config.model_behind(member)
        # Without `model`, the name comes with each request.
        if entry.optimize == "cost" and model.model and cost_of(Usage(1), model, model.model) is None:
            raise SetupError(
                f'[models.{name}] has optimize = "cost", and the price of {model.model} is not known. '
                f"Give {member!r} one, in dollars for a million tokens: price = {{ input = 5, output = 25 }}"
            )
