"""Plans how a config's local models are loaded, and makes every check that needs no weights."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from agentspec.adapters.backends.local.prompt import PromptBuilder
from agentspec.adapters.backends.local.tokenizer import read_tokenizer
from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.config import LocalModelSettings
from agentspec.core.errors import SetupError
from agentspec.engine import machine
from agentspec.engine.drafting.small_model import KV_WINDOW_SLOTS, KV_WINDOWS
from agentspec.engine.footprint import footprint_of
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.plan import ModelLoadOptions, ModelLoadPlan, make_plans

log = logging.getLogger(__name__)

_DEFAULT_HOST_BYTES = 1 << 33


@dataclass(frozen=True, slots=True)
class LocalModelPlan:
    settings: LocalModelSettings
    prompt_builder: PromptBuilder
    plan: ModelLoadPlan
    draft: ModelLoadPlan | None
    host_bytes: int
    """The host memory for KV that the GPU evicts."""


def plan_models(entries: Mapping[str, LocalModelSettings]) -> dict[str, LocalModelPlan]:
    prompt_builders = {}
    load_options = dict[tuple[str, str], ModelLoadOptions]()
    for name, entry in entries.items():
        checkpoint = find_checkpoint(entry.model)
        prompt_builders[name] = PromptBuilder(checkpoint, entry.tool_format)
        options = ModelLoadOptions(
            checkpoint, entry.device, entry.precision, entry.kv_memory, fast_paths=entry.fast_paths
        )
        load_options[name, "main"] = options
        if entry.speculate and entry.draft_model:
            load_options[name, "draft"] = _draft_options(entry.draft_model, options, prompt_builders[name].vocabulary)
    plans = dict(zip(load_options, make_plans(list(load_options.values())), strict=True))
    planned = {}
    for name, entry in entries.items():
        plan = plans[name, "main"]
        draft = plans.get((name, "draft"))
        planned[name] = LocalModelPlan(entry, prompt_builders[name], plan, draft, _host_budget(entry, plan))
    return planned


def _host_budget(entry: LocalModelSettings, plan: ModelLoadPlan) -> int:
    """Return the bytes of host memory for evicted KV.

    Pinned memory cannot be swapped, so this never takes much of what is free.
    """
    configured = entry.kv_host_memory
    free = machine.available_memory()
    if plan.runner != "gpu" or not entry.prefix_cache:
        return 0
    if configured is None:
        return min(plan.kv_bytes, free // 4, _DEFAULT_HOST_BYTES)
    if configured > free * 3 // 4:
        raise SetupError(f"kv_host_memory is over three quarters of the {free / 1e9:.1f} GB that are free. Lower it.")
    return configured


def _draft_options(name: str, target: ModelLoadOptions, vocabulary: Vocabulary) -> ModelLoadOptions:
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
    return replace(
        target, checkpoint=small, kv_bytes=None, kv_tokens=KV_WINDOWS * min(KV_WINDOW_SLOTS, small.context_window)
    )
