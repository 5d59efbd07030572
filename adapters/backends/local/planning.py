"""Everything that can refuse a config's local models, without their weights."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from agentspec.adapters.backends.local.prompt import PromptBuilder
from agentspec.adapters.backends.local.tokenizer import read_tokenizer
from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.config import LocalModelSettings
from agentspec.core.errors import SetupError
from agentspec.engine import machine
from agentspec.engine.drafting.small_model import LANE_SLOTS, LANES
from agentspec.engine.footprint import footprint_of
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.plan import LoadOptions, LoadPlan, make_plans

log = logging.getLogger(__name__)

_DEFAULT_HOST_BYTES = 1 << 33


@dataclass(frozen=True, slots=True)
class LocalModelPlan:
    settings: LocalModelSettings
    prompter: PromptBuilder
    plan: LoadPlan
    draft: LoadPlan | None
    host_bytes: int
    """For KV that a card evicts."""


def plan_models(entries: Mapping[str, LocalModelSettings]) -> dict[str, LocalModelPlan]:
    prompters = {}
    wishes = dict[tuple[str, str], LoadOptions]()
    for name, entry in entries.items():
        checkpoint = find_checkpoint(entry.model)
        prompters[name] = PromptBuilder(checkpoint, entry.tool_format)
        wish = LoadOptions(checkpoint, entry.device, entry.precision, entry.kv_memory, fast_paths=entry.fast_paths)
        wishes[name, "main"] = wish
        if entry.speculate and entry.draft_model:
            wishes[name, "draft"] = _draft_wish(entry.draft_model, wish, prompters[name].vocabulary)
    plans = dict(zip(wishes, make_plans(list(wishes.values())), strict=True))
    return {
        name: LocalModelPlan(entry, prompters[name], plan, plans.get((name, "draft")), _host_budget(entry, plan))
        for name, entry in entries.items()
        for plan in [plans[name, "main"]]
    }


def _host_budget(entry: LocalModelSettings, plan: LoadPlan) -> int:
    """Pinned memory cannot be swapped, so it never takes much of what is free."""
    asked = entry.kv_host_memory
    free = machine.available_memory()
    if plan.runner != "gpu" or not entry.prefix_cache:
        return 0
    if asked is None:
        return min(plan.kv_bytes, free // 4, _DEFAULT_HOST_BYTES)
    if asked > free * 3 // 4:
        raise SetupError(f"kv_host_memory is over three quarters of the {free / 1e9:.1f} GB that are free. Lower it.")
    return asked


def _draft_wish(name: str, target: LoadOptions, vocabulary: Vocabulary) -> LoadOptions:
    try:
        small = find_checkpoint(name)
    except SetupError as error:
        raise SetupError(f"draft_model: {error}") from None
    if 2 * footprint_of(small).layer_matrices > footprint_of(target.checkpoint).layer_matrices:
        log.warning("draft_model %s is over half the size of the model, so it will hardly be used.", name)
    if not vocabulary.agrees_with(Vocabulary(small.name, read_tokenizer(small).backend_tokenizer)):
        raise SetupError(
            f"draft_model {small.name} has another vocabulary than {target.checkpoint.name}. "
            "Choose a model of the same family."
        )
    return replace(target, checkpoint=small, kv_bytes=None, kv_tokens=LANES * min(LANE_SLOTS, small.context_window))
