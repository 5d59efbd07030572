"""From a config entry to a running local backend."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.progress import track

from agentspec.adapters.backends.local.backend import LocalBackend
from agentspec.adapters.backends.local.earlier_replies import ReplyHistory
from agentspec.adapters.backends.local.prompt import Prompter, read_tokenizer
from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.config import Config, LocalModel
from agentspec.core.errors import SetupError
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.costs import measured_curve
from agentspec.engine.drafting.base import Source
from agentspec.engine.drafting.controller import Controller, lookups
from agentspec.engine.drafting.small_model import LANE_SLOTS, LANES, SmallModel
from agentspec.engine.engine import Engine
from agentspec.engine.hub import fetch_weights, find_checkpoint
from agentspec.engine.plan import Plan, make_plan, slot_bytes
from agentspec.engine.runners.base import Runner
from agentspec.engine.runners.weight_cache import WeightCache
from agentspec.engine.spill.blocks import Shelf
from agentspec.state.shelves import DiskShelf, RedisShelf
from agentspec.state.store import Retention, Store

log = logging.getLogger(__name__)


class LocalLoader:
    """Loads models one after another, so that each is sized to the memory that the others leave."""

    def __init__(self, config: Config, store: Store) -> None:
        folder, lifetime = Path(config.state_dir).expanduser(), config.state_days * 86_400
        self._store = store
        self._weights = WeightCache(folder / "weights", lifetime)
        disk = DiskShelf(folder / "kv", Retention(lifetime, config.kv_disk_size))
        with suppress(OSError):
            disk.remove_expired()
        self._shelves: list[Shelf] = [disk] if config.kv_disk_size else []
        if config.redis_url and config.kv_redis_size:
            self._shelves.append(RedisShelf(config.redis_url, Retention(lifetime, config.kv_redis_size)))
        self._promised_bytes = 0

    def load(self, settings: LocalModel) -> LocalBackend:
        # Everything that can refuse the model comes before the download.
        checkpoint = find_checkpoint(settings.model)
        prompter = Prompter(checkpoint, settings.tool_format)
        plan = make_plan(checkpoint, settings.device, settings.precision, settings.kv_memory, self._promised_bytes)
        sources = lookups()
        if settings.speculate and settings.draft_model:
            sources.append(self.small_model(settings.draft_model, plan, prompter.vocabulary, settings.threads))

        runner = self.runner(plan, settings.threads)
        curve = measured_curve(runner, plan.window)
        drafter = Controller(curve, sources) if settings.speculate else None
        engine = Engine(runner, drafter, prefix_cache=settings.prefix_cache, curve=curve, shelves=self._shelves)
        history = ReplyHistory(self._store, prompter.vocabulary.digest, checkpoint.vocabulary_size)
        log.info(
            "Loaded: %s; context of %d tokens, KV for %d (%.2f GB); %s tool calls",
            *(runner.description, plan.window, plan.capacity, plan.kv_bytes / 1e9, prompter.form.name),
        )
        return LocalBackend(checkpoint, prompter, engine, history if drafter else None)

    def runner(self, plan: Plan, threads: int | None = None) -> Runner:
        def with_progress(layers: range) -> Iterable[int]:
            return track(layers, "Packing weights", console=Console(stderr=True), transient=True)

        fetch_weights(plan.checkpoint)
        log.info("Loading %s", plan.checkpoint.name)
        runner = plan.load(threads, with_progress, self._weights)
        if plan.device.type != "cuda":
            # Mapped weights are page cache, which the system counts as free.
            self._promised_bytes += plan.kv_bytes + plan.tuned * plan.weight_bytes
        return runner

    def small_model(self, name: str, target: Plan, vocabulary: Vocabulary, threads: int | None = None) -> Source:
        try:
            small = find_checkpoint(name)
        except SetupError as error:
            raise SetupError(f"draft_model: {error}") from None
        if 2 * small.layer_parameters > target.checkpoint.layer_parameters:
            log.warning("draft_model %s is over half the size of the model, so it will hardly be used.", name)
        _check_vocabulary(small, target.checkpoint, vocabulary)
        kv_bytes = LANES * min(LANE_SLOTS, small.context_window) * slot_bytes(small, target.precision)
        promised = self._promised_bytes + (target.kv_bytes + target.weight_bytes) * (target.device.type != "cuda")
        plan = make_plan(small, str(target.device), target.precision, kv_bytes, promised)
        runner = self.runner(plan, threads)
        curve = measured_curve(runner, plan.capacity // LANES)
        log.info("Loaded, to draft for %s", target.checkpoint.name)
        return SmallModel(runner, curve, target.checkpoint.vocabulary_size, small.vocabulary_size)


def _check_vocabulary(small: Checkpoint, target: Checkpoint, vocabulary: Vocabulary) -> None:
    if not vocabulary.agrees_with(Vocabulary(small.name, read_tokenizer(small).backend_tokenizer)):
        raise SetupError(
            f"draft_model {small.name} has another vocabulary than {target.name}. Choose a model of the same family."
        )
