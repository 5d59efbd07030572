"""Loads a planned model's weights, and builds its engine and its backend."""

import gc
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

from agentspec.adapters.backends.local.backend import LocalBackend
from agentspec.adapters.backends.local.earlier_replies import DraftingReplyCache
from agentspec.adapters.backends.local.planning import LocalModelPlan, plan_models
from agentspec.config import Config
from agentspec.core.errors import SetupError
from agentspec.engine import devices
from agentspec.engine.costs import measure_cost_model
from agentspec.engine.drafting.base import DraftSource
from agentspec.engine.drafting.controller import DraftController, lookups
from agentspec.engine.drafting.small_model import KV_WINDOWS, DraftModelSource
from agentspec.engine.engine import Engine
from agentspec.engine.hub import fetch_weights
from agentspec.engine.loading import load_runner
from agentspec.engine.plan import ModelLoadPlan
from agentspec.engine.runners.base import ModelRunner
from agentspec.engine.runners.gpu import GpuRunner
from agentspec.engine.spill.blocks import KvBlobCache
from agentspec.engine.weights.cache import WeightCache
from agentspec.state.blob_store import DiskBlobCache, RedisBlobCache
from agentspec.state.store import RetentionPolicy, Store

log = logging.getLogger(__name__)

_DEFAULT_DISK_BYTES = 10**10


class LocalModelLoader:
    def __init__(self, config: Config, store: Store) -> None:
        folder = Path(config.state_dir).expanduser()
        lifetime = config.state_days * 86_400
        self._store = store
        self._weights = WeightCache(folder / "weights", lifetime)
        disk_bytes = _DEFAULT_DISK_BYTES if config.kv_disk_size is None else config.kv_disk_size
        disk = DiskBlobCache(folder / "kv", RetentionPolicy(lifetime, disk_bytes))
        with suppress(OSError):
            disk.remove_expired()
        self._blob_stores: list[KvBlobCache] = []
        # Reading KV off a card stalls its passes, so there the disk is used only if the user asks for it.
        self._gpu_blob_stores: list[KvBlobCache] = []
        if disk_bytes:
            self._blob_stores.append(disk)
        if config.kv_disk_size:
            self._gpu_blob_stores.append(disk)
        if config.redis_url and config.kv_redis_size:
            redis = RedisBlobCache(config.redis_url, RetentionPolicy(lifetime, config.kv_redis_size))
            self._blob_stores.append(redis)
            self._gpu_blob_stores.append(redis)

    def load(self, planned: LocalModelPlan, on_fault: Callable[[str], object] = str) -> LocalBackend:
        """Load a model as planned. If its device is "auto" and the card runs out of memory, load it on the CPU."""
        try:
            return self._load(planned, on_fault)
        except (SetupError, RuntimeError) as error:
            if planned.settings.device != "auto" or not devices.is_out_of_memory(error):
                raise
        log.warning("Going on with the CPU: the card ran out of memory while loading %s", planned.plan.checkpoint.name)
        # Only now is the error gone, whose frames held the weights.
        gc.collect()
        torch.cuda.empty_cache()
        on_cpu = planned.settings.model_copy(update={"device": "cpu"})
        return self._load(plan_models({"": on_cpu})[""], on_fault)

    def _load(self, planned: LocalModelPlan, on_fault: Callable[[str], object]) -> LocalBackend:
        settings = planned.settings
        plan = planned.plan
        prompt_builder = planned.prompt_builder
        sources = [*lookups(), *self.small_model(planned)]
        runner = self.runner(plan, settings.threads)
        curve = measure_cost_model(runner, min(plan.window, runner.capacity))
        drafter = DraftController(curve, sources) if settings.speculate else None
        host_blocks = runner.host_blocks(planned.host_bytes) if isinstance(runner, GpuRunner) else None
        engine = Engine(
            runner,
            drafter,
            prefix_cache=settings.prefix_cache,
            curve=curve,
            blob_stores=self._gpu_blob_stores if plan.runner == "gpu" else self._blob_stores,
            host_blocks=host_blocks,
        )
        history = DraftingReplyCache(self._store, prompt_builder.vocabulary.digest, plan.checkpoint.vocabulary_size)
        log.info(
            "Loaded on the %s runner: %s; context of %d tokens, KV for %d (%.2f GB); %s tool calls",
            *(plan.runner, runner.description, min(plan.window, runner.capacity), runner.capacity),
            *(plan.kv_bytes / 1e9, prompt_builder.form.name),
        )
        return LocalBackend(
            plan.checkpoint,
            prompt_builder,
            engine,
            history if drafter else None,
            settings.max_queue,
            on_fault,
            idle_prefill=settings.idle_prefill,
        )

    def runner(self, plan: ModelLoadPlan, threads: int | None = None) -> ModelRunner:
        def with_progress(layers: range) -> Iterable[int]:
            task = "Packing weights" if plan.runner == "tuned" else "Reading weights"
            return track(layers, task, console=Console(stderr=True), transient=True)

        fetch_weights(plan.checkpoint)
        log.info("Loading %s", plan.checkpoint.name)
        return load_runner(plan, threads, with_progress, self._weights)

    def small_model(self, planned: LocalModelPlan) -> list[DraftSource]:
        """Load the draft model, if there is one."""
        plan = planned.draft
        if plan is None:
            return []
        runner = self.runner(plan, planned.settings.threads)
        target = planned.plan.checkpoint
        curve = measure_cost_model(runner, runner.capacity // KV_WINDOWS)
        log.info("Loaded, to draft for %s", target.name)
        return [DraftModelSource(runner, curve, target.vocabulary_size, plan.checkpoint.vocabulary_size)]
