"""Tiny random models, and a stand-in for a model where only the bookkeeping is under test."""

import copy
import zlib
from dataclasses import replace
from itertools import repeat

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from agentspec.engine.costs import ForwardPassCostModel
from agentspec.engine.drafting.controller import DraftController, lookups
from agentspec.engine.engine import StepFailure
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.loading import load_runner
from agentspec.engine.plan import make_plan
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.weights.cache import PackedWeights
from agentspec.engine.weights.packed import packed_arrays

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# No width is a multiple of a tile or a group, so every padded edge is exercised.
SHAPE = {
    "vocab_size": 203,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1400,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 350}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.2],
    "long_factor": [1.5, 3.0, 9.0],
}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 9, "sliding_window": 40}
GPU_ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 48, "rope_parameters": YARN_ROPE}),
    "mistral": ("mistral", {"sliding_window": 70, "num_key_value_heads": 6}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "phi3": ("phi3", {"sliding_window": 70}),
}
ARCHITECTURES = GPU_ARCHITECTURES | {
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "phi4": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 700}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
    ),
}
"""Those with a spec."""


def save_tiny_model(folder, architecture="llama", shape=SHAPE, **saving):
    """`architecture` is a key of ARCHITECTURES, or a model type and its options."""
    model_type, options = ARCHITECTURES[architecture] if isinstance(architecture, str) else architecture
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(shape | options))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        # Fresh norms are all 1 and biases all 0, which would hide a runner that ignores them.
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in name else 0, 0.15)
    model.save_pretrained(folder, **saving)
    return model, find_checkpoint(str(folder))


def tuned_runner(checkpoint, capacity, int8=True, threads=2, precision=None, **options):
    from agentspec.engine.runners.tuned import TunedCpuRunner  # the GPU tests need no compiler

    weights = PackedWeights.in_memory(packed_arrays(checkpoint, precision or ("int8" if int8 else "float32"), iter))
    return TunedCpuRunner(checkpoint, weights, capacity, threads=threads, **options)


def general_runner(checkpoint, capacity, precision="float32", device="cpu"):
    """Loaded as the engine loads it, with the check against transformers."""
    plan = make_plan(checkpoint, device, precision)
    return load_runner(replace(plan, runner="general", capacity=capacity), threads=1)


def prompt(seed, length):
    return np.random.default_rng(seed).integers(3, 203, length).astype(np.int32)


def worst_error(runner, model):
    """Two sequences on shuffled slots, in ragged passes of a prefill, a draft's worth, and one token."""
    tokens = [prompt(0, 600), prompt(1, 90)]
    slots = np.split(np.random.default_rng(0).permutation(1400).astype(np.int32), [600])
    got = [[], []]
    for bounds in [[(0, 594), (0, 1)], [(594, 599), (1, 89)], [(599, 600), (89, 90)]]:
        spans = [SequenceChunk(tokens[i][a:b], slots[i][:b], b - a) for i, (a, b) in enumerate(bounds)]
        for pieces, logits in zip(got, runner.forward(spans), strict=True):
            pieces.append(logits)
    with torch.no_grad():
        wanted = np.concatenate([model(torch.from_numpy(one)[None].long()).logits[0] for one in tokens])
    return np.abs(np.concatenate(got[0] + got[1]) - wanted).max() / np.abs(wanted).max()


class HashRunner:
    """Its logits hash what the slots hold, so a slot that is lost, shared or stale changes the text."""

    description = identity = "hashes"
    slot_bytes = 8

    def __init__(self, capacity, prefill_chunk=16, vocabulary=4):
        self.capacity, self.prefill_chunk, self.vocabulary = capacity, prefill_chunk, vocabulary
        self.held = np.zeros(capacity, np.int64)
        self.passes = []

    @property
    def rows_computed(self):
        return sum(map(sum, self.passes))

    def forward(self, spans):
        self.passes.append([len(span.tokens) for span in spans])
        for span in spans:
            for position, token in enumerate(span.tokens, len(span.slots) - len(span.tokens)):
                before = self.held[span.slots[position - 1]] if position else 0
                self.held[span.slots[position]] = zlib.crc32(f"{before} {token}".encode())
        return [self._outputs(span) for span in spans]

    def read_kv(self, slots):
        return self.held[slots].view(np.uint8)

    def write_kv(self, slots, data, first):
        self.held[slots] = data.view(np.int64)[first : first + len(slots)]

    def _outputs(self, span):
        ends = range(len(span.slots) - span.outputs + 1, len(span.slots) + 1)
        seeds = [zlib.crc32(self.held[span.slots[:end]].tobytes()) for end in ends]
        rows = [np.random.default_rng(seed).normal(size=self.vocabulary) for seed in seeds]
        return np.array(rows, np.float32).reshape(-1, self.vocabulary)


class Scripted:
    """Drafts whatever it is told to, at any cost."""

    def __init__(self, rest_of):
        self.rest_of = rest_of

    def drafts(self, limits, shapes):
        return {sequence: self.rest_of(sequence)[: min(limit, 15)] for sequence, limit in limits.items()}

    def learn(self, sequence, picked):
        pass


class SetCurve(ForwardPassCostModel):
    """Costs that do not depend on the test machine."""

    def __init__(self, base=1.0, row=0.1):
        self.base, self.row = base, row

    def seconds(self, shapes):
        return self.base + self.row * sum(shape.rows for shape in shapes)

    def row_seconds(self, pass_rows, shape):
        return repeat(self.row)

    def record(self, shapes, seconds):
        pass


def controller(*sources, row=0.1):
    return DraftController(SetCurve(row=row), list(sources) or lookups())


def finish(engine, *sequences):
    """Run these to their end, and return every step's progress."""
    for sequence in sequences:
        engine.add(sequence)
    progress = []
    for _ in range(100_000):
        if engine.idle:
            return progress
        for result in engine.step():
            if isinstance(result, StepFailure):
                raise result.error
            progress.append(result)
    raise AssertionError("the engine makes no progress")


def written(sequence):
    return sequence.tokens[sequence.prompt_length :].tolist()
