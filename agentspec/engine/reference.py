"""transformers' own plain forward pass, against which a runner is checked."""

import copy
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.general.loading import misshapen_tensor, missing_tensor
from agentspec.engine.weights.source import expert_matrices

_CPU = torch.device("cpu")


def plain_logits(model: Any, tokens: Ints, device: torch.device = _CPU) -> Floats:
    """Run all these tokens at once, with no cache."""
    given = torch.as_tensor(tokens, dtype=torch.long, device=device)
    arithmetic = _LinearInFloat32() if device.type == "cpu" else nullcontext()
    with torch.no_grad(), arithmetic:
        logits: Floats = model(input_ids=given[None], use_cache=False).logits[0].float().cpu().numpy()
    return logits


def logits_from_disk(checkpoint: Checkpoint, tokens: Ints, device: torch.device = _CPU) -> Floats:
    """Compute the logits of a model with a spec in float32. Each module has its weights only while it runs.

    Loading it whole could take twice the memory that it runs in.
    """
    stored = checkpoint.weights()

    def fill(prefix: str, module: nn.Module, inputs: object) -> None:
        for name, parameter in module.named_parameters(prefix, recurse=False):
            parameter.data = _stored_tensor(checkpoint, stored, name, parameter).to(device).float()

    def empty(module: nn.Module, *unused: object) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = torch.zeros((), device=device).expand(parameter.shape)

    config = copy.deepcopy(checkpoint.config)
    with no_init_weights():  # so the weights' memory is never touched
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    for prefix, module in model.named_modules():
        empty(module)
        module.register_forward_pre_hook(partial(fill, prefix))
        module.register_forward_hook(empty)
    return plain_logits(model.to(device).eval(), tokens, device)


class _LinearInFloat32(TorchFunctionMode):
    """Runs linear layers in float32.

    Most CPUs have no arithmetic in 16 bits, and are many times faster at converting the weights first.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.linear or kwargs:
            return func(*args, **(kwargs or {}))
        widened: list[Any] = [arg if arg is None else arg.float() for arg in args]
        return func(*widened).to(args[0].dtype)


def _stored_tensor(
    checkpoint: Checkpoint, stored: dict[str, torch.Tensor], name: str, wanted: nn.Parameter
) -> torch.Tensor:
    module, _, own_name = name.rpartition(".")
    if name == "lm_head.weight" and name not in stored and checkpoint.required_spec.tied:
        name = "model.embed_tokens.weight"
    try:
        if wanted.dim() == 3:
            which = ["gate_up_proj", "down_proj"].index(own_name)
            tensor = torch.stack([expert_matrices(stored, module, number)[which] for number in range(len(wanted))])
        else:
            tensor = stored[name]
    except KeyError as error:
        raise missing_tensor(checkpoint, error.args[0]) from None
    except (IndexError, RuntimeError):  # experts that are too few, or unequal
        raise missing_tensor(checkpoint, name) from None
    if tensor.shape != wanted.shape:
        raise misshapen_tensor(checkpoint, name, tensor.shape, wanted.shape)
    return tensor
