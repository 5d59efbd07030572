"""Everything that can refuse a config's local models, without their weights."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from agentspec.adapters.backends.local.prompt import Prompter, read_tokenizer
from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.config import LocalModel
from agentspec.core.errors import SetupError
from agentspec.engine.drafting.small_model import LANE_SLOTS, LANES
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.plan import Plan, Wish, make_plans

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Planned:
    settings: LocalModel
    prompter: Prompter
    plan: Plan
    draft: Plan | None


def plan_models(entries: Mapping[str, LocalModel]) -> dict[str, Planned]:
    prompters, wishes = {}, dict[tuple[str, str], Wish]()
    for name, entry in entries.items():
        checkpoint = find_checkpoint(entry.model)
        prompters[name] = Prompter(checkpoint, entry.tool_format)
        wish = Wish(checkpoint, entry.device, entry.precision, entry.kv_memory, fast_paths=entry.fast_paths)
        wishes[name, "main"] = wish
        if entry.speculate and entry.draft_model:
            wishes[name, "draft"] = _draft_wish(entry.draft_model, wish, prompters[name].vocabulary)
    plans = dict(zip(wishes, make_plans(list(wishes.values())), strict=True))
    return {
        name: Planned(entry, prompters[name], plans[name, "main"], plans.get((name, "draft")))
        for name, entry in entries.items()
    }


def _draft_wish(name: str, target: Wish, vocabulary: Vocabulary) -> Wish:
    try:
        small = find_checkpoint(name)
    except SetupError as error:
        raise SetupError(f"draft_model: {error}") from None
    if 2 * small.layer_parameters > target.checkpoint.layer_parameters:
        log.warning("draft_model %s is over half the size of the model, so it will hardly be used.", name)
    if not vocabulary.agrees_with(Vocabulary(small.name, read_tokenizer(small).backend_tokenizer)):
        raise SetupError(
            f"draft_model {small.name} has another vocabulary than {target.checkpoint.name}. "
            "Choose a model of the same family."
        )
    return replace(target, checkpoint=small, kv_bytes=None, kv_tokens=LANES * min(LANE_SLOTS, small.context_window))
