"""Builds transformers' own class for a checkpoint."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from agentspec.core.errors import SetupError
from agentspec.engine.checkpoint import ELSEWHERE, Checkpoint
from agentspec.engine.trust import cause_of


def empty_model(checkpoint: Checkpoint) -> Any:
    """Build the model without memory for its weights."""
    try:
        with torch.device("meta"):
            return _auto_class(checkpoint).from_config(copy.deepcopy(checkpoint.whole_config))
    except Exception as error:  # transformers raises many kinds, such as for a library that is missing
        raise SetupError(f"transformers cannot build {checkpoint.name}: {cause_of(error)}. {ELSEWHERE}") from error


def load_model(checkpoint: Checkpoint, dtype: torch.dtype | str) -> Any:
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
    if getattr(checkpoint.config, "attn_logit_softcapping", None):
        # The default, torch's fused attention, leaves the cap out without a word.
        model.set_attn_implementation("eager")
    return model.eval().requires_grad_(False)


def missing_tensor(checkpoint: Checkpoint, name: str) -> SetupError:
    return SetupError(f"{checkpoint.name} lacks the tensor {name}, which its config.json implies.")


def misshapen_tensor(checkpoint: Checkpoint, name: str, found: torch.Size, wanted: torch.Size) -> SetupError:
    shapes = f"{list(found)}, where its config.json implies {list(wanted)}"
    return SetupError(f"{checkpoint.name} has a tensor {name} of shape {shapes}.")


def _auto_class(checkpoint: Checkpoint) -> Any:
    if checkpoint.whole_config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForCausalLM
    return AutoModelForImageTextToText
