"""transformers' own plain forward pass, against which a runner is checked."""

import copy
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.checkpoint import Checkpoint, StoredTensor, as_floats
from agentspec.engine.general.loading import stored_parameter, stored_tensor
from agentspec.engine.weights.source import InputSizes, row_slices

_CPU = torch.device("cpu")
_CALIBRATION_TOKENS = 128


def plain_logits(model: Any, tokens: Ints, device: torch.device = _CPU) -> Floats:
    """Run all these tokens at once, with no cache."""
    given = torch.as_tensor(tokens, dtype=torch.long, device=device)
    arithmetic = _LinearInFloat32() if device.type == "cpu" else nullcontext()
    with torch.no_grad(), arithmetic:
        logits: Floats = model(input_ids=given[None], use_cache=False).logits[0].float().cpu().numpy()
    return logits


def logits_from_disk(checkpoint: Checkpoint, tokens: Ints, device: torch.device = _CPU) -> Floats:
    """Compute the logits of a model with a spec in float32."""
    return plain_logits(_model_on_disk(checkpoint, tokens, device), np.arange(len(tokens), dtype=np.int32), device)


def measure_input_sizes(checkpoint: Checkpoint, device: torch.device = _CPU) -> InputSizes:
    """Find how large each input of each matrix tends to be.

    The same few inputs are large whatever the text, so random tokens serve, and no text is favoured.
    """
    size = checkpoint.vocabulary_size
    count = min(_CALIBRATION_TOKENS, checkpoint.context_window)
    tokens = np.random.default_rng(0).integers(min(300, size // 2), min(8000, size), count, np.int32)
    sizes = {}

    def record(name: str, module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        # The first token's activations are huge, and unlike any other's.
        rows = inputs[0].flatten(0, -2)[1:]
        sizes[name] = rows.square().mean(0).sqrt().cpu()

    model = _model_on_disk(checkpoint, tokens, device)
    model.lm_head = nn.Identity()
    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        if hasattr(module, "weight") and module.weight.dim() == 2:
            module.register_forward_pre_hook(partial(record, name))
    plain_logits(model, np.arange(count, dtype=np.int32), device)
    return sizes


def _model_on_disk(checkpoint: Checkpoint, tokens: Ints, device: torch.device) -> Any:
    """Return a model that takes the positions of these tokens. Each module has its weights only while it runs.

    Loading it whole could take twice the memory that it runs in.
    """
    stored = checkpoint.weights()

    def fill(prefix: str, module: nn.Module, inputs: object) -> None:
        for name, parameter in module.named_parameters(prefix, recurse=False):
            parameter.data = stored_parameter(checkpoint, stored, name, parameter).to(device).float()

    def empty(module: nn.Module, *unused: object) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = torch.zeros((), device=device).expand(parameter.shape)

    config = copy.deepcopy(checkpoint.config)
    with no_init_weights():  # so the weights' memory is never touched
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    embedding = model.get_input_embeddings()
    table = stored_tensor(checkpoint, stored, "model.embed_tokens.weight", embedding.weight)
    model.lm_head = _SlicedHead(stored_tensor(checkpoint, stored, "lm_head.weight", model.lm_head.weight))
    for prefix, module in model.named_modules():
        empty(module)
        if module is not embedding:
            module.register_forward_pre_hook(partial(fill, prefix))
            module.register_forward_hook(empty)
    # The table gets one row for each position, and so the positions stand in for the tokens.
    embedding.weight = nn.Parameter(torch.cat([as_floats(table[token : token + 1]) for token in tokens]).float())
    embedding.padding_idx = None
    return model.to(device).eval()


class _SlicedHead(nn.Module):
    """Computes the logits with a few of the head's rows in memory at a time."""

    def __init__(self, head: StoredTensor) -> None:
        super().__init__()
        self._slices = row_slices(head)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return torch.cat([nn.functional.linear(hidden, as_floats(rows).to(hidden)) for rows in self._slices], dim=-1)


class _LinearInFloat32(TorchFunctionMode):
    """Runs linear layers in float32.

    Most CPUs have no arithmetic in 16 bits, and are many times faster at converting the weights first.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.linear or kwargs:
            return func(*args, **(kwargs or {}))
        widened: list[Any] = [arg if arg is None else arg.float() for arg in args]
        return func(*widened).to(args[0].dtype)
