"""Builds transformers' own class for a checkpoint."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from agentspec.core.errors import SetupError
from agentspec.engine.checkpoint import ELSEWHERE, Checkpoint, StoredTensor, as_floats
from agentspec.engine.gguf.checkpoint import GgufCheckpoint
from agentspec.engine.trust import cause_of
from agentspec.engine.weights.source import expert_matrices


def empty_model(checkpoint: Checkpoint) -> Any:
    """Build the model without memory for its weights."""
    try:
        with torch.device("meta"):
            return _auto_class(checkpoint).from_config(copy.deepcopy(checkpoint.whole_config))
    except Exception as error:  # transformers raises many kinds, such as for a library that is missing
        raise SetupError(f"transformers cannot build {checkpoint.name}: {cause_of(error)}. {ELSEWHERE}") from error


def load_model(checkpoint: Checkpoint, dtype: torch.dtype | str) -> Any:
    model = _from_gguf(checkpoint, dtype) if isinstance(checkpoint, GgufCheckpoint) else _pretrained(checkpoint, dtype)
    if getattr(checkpoint.config, "attn_logit_softcapping", None):
        # The default, torch's fused attention, leaves the cap out without a word.
        model.set_attn_implementation("eager")
    return model.eval().requires_grad_(False)


def _from_gguf(checkpoint: GgufCheckpoint, dtype: torch.dtype | str) -> Any:
    if dtype == "auto":
        dtype = torch.float32
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(copy.deepcopy(checkpoint.config), dtype=dtype)
    model.tie_weights()
    stored = checkpoint.weights()
    for name, parameter in model.named_parameters():
        parameter.data.copy_(stored_parameter(checkpoint, stored, name, parameter))
    return model


def _pretrained(checkpoint: Checkpoint, dtype: torch.dtype | str) -> Any:
    checkpoint.weights()  # names a file that is missing or damaged
    options = {}
    if getattr(checkpoint.whole_config, "quantization_config", None):
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    try:
        model, report = _auto_class(checkpoint).from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    except Exception as error:
        raise SetupError(f"transformers cannot load {checkpoint.name}: {cause_of(error)}") from error
    # transformers has filled these with random numbers.
    if report["missing_keys"]:
        raise missing_tensor(checkpoint, min(report["missing_keys"]))
    if report["mismatched_keys"]:
        raise misshapen_tensor(checkpoint, *min(report["mismatched_keys"]))
    return model


def stored_parameter(
    checkpoint: Checkpoint, stored: dict[str, StoredTensor], name: str, wanted: nn.Parameter
) -> torch.Tensor:
    """Read the numbers of one parameter of a model with a spec. transformers has a layer's experts in one stack."""
    if wanted.dim() < 3:
        return as_floats(stored_tensor(checkpoint, stored, name, wanted))
    module, _, own_name = name.rpartition(".")
    which = ["gate_up_proj", "down_proj"].index(own_name)
    stack = torch.empty(wanted.shape, dtype=wanted.dtype)
    for number, expert in enumerate(stack):
        try:
            matrix = expert_matrices(stored, module, number)[which].joined()
        except KeyError as error:
            raise missing_tensor(checkpoint, error.args[0]) from None
        except (IndexError, RuntimeError):  # experts that are too few, or unequal
            raise missing_tensor(checkpoint, name) from None
        if matrix.shape != expert.shape:
            raise misshapen_tensor(checkpoint, name, (len(stack), *matrix.shape), wanted.shape)
        expert.copy_(matrix)
    return stack


def stored_tensor(
    checkpoint: Checkpoint, stored: dict[str, StoredTensor], name: str, wanted: nn.Parameter
) -> StoredTensor:
    """Find a parameter's tensor without reading it, or name it if it is missing or misshapen."""
    if name == "lm_head.weight" and name not in stored and checkpoint.required_spec.tied:
        name = "model.embed_tokens.weight"
    if name not in stored:
        raise missing_tensor(checkpoint, name)
    if stored[name].shape != wanted.shape:
        raise misshapen_tensor(checkpoint, name, stored[name].shape, wanted.shape)
    return stored[name]


def missing_tensor(checkpoint: Checkpoint, name: str) -> SetupError:
    return SetupError(f"{checkpoint.name} lacks the tensor {name}, which its config implies.")


def misshapen_tensor(checkpoint: Checkpoint, name: str, found: tuple[int, ...], wanted: torch.Size) -> SetupError:
    shapes = f"{list(found)}, where its config implies {list(wanted)}"
    return SetupError(f"{checkpoint.name} has a tensor {name} of shape {shapes}.")


def _auto_class(checkpoint: Checkpoint) -> Any:
    if checkpoint.whole_config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForCausalLM
    return AutoModelForImageTextToText
