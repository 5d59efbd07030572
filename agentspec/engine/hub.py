"""Finds a model's files: in a folder, or on the Hugging Face Hub."""

import logging
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from agentspec.core.errors import SetupError
from agentspec.engine.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
]


def find_checkpoint(model: str) -> Checkpoint:
    """Open a model by folder or by Hugging Face id, fetching everything but the weights."""
    if _is_folder(model):
        return Checkpoint.open(model, Path(model).expanduser())
    if model.startswith((".", "/", "~")) or Path(model).exists():
        raise SetupError(f"{model} is not a folder. Give a folder that holds config.json, or a Hugging Face id.")
    config = _fetch(model, "config.json")
    if config is None:
        raise SetupError(f"{model} has no config.json. Give a model in the Hugging Face format (not GGUF or ONNX).")
    checkpoint = Checkpoint.open(model, config.parent)
    for name in _DESCRIPTION_FILES[1:]:
        _fetch(model, name, revision=config.parent.name, optional=True)
    return checkpoint


def fetch_weights(checkpoint: Checkpoint) -> None:
    if not _is_folder(checkpoint.name):
        for name in checkpoint.weight_files():
            _fetch(checkpoint.name, name, revision=checkpoint.folder.name)


def _is_folder(model: str) -> bool:
    return Path(model).expanduser().is_dir()


def _fetch(model: str, name: str, revision: str | None = None, *, optional: bool = False) -> Path | None:
    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except GatedRepoError:
        raise SetupError(f"{model} is gated. Accept its terms on huggingface.co, then set HF_TOKEN.") from None
    except (RepositoryNotFoundError, HFValidationError):
        raise SetupError(
            f"{model} is neither a folder nor a model on Hugging Face. Check the spelling, "
            "or set HF_TOKEN if it is private."
        ) from None
    except (LocalEntryNotFoundError, HfHubHTTPError, OSError) as error:
        if optional and isinstance(error, LocalEntryNotFoundError):
            # Mirrors answer for an absent file with a bare 403 or 404.
            answer = error.__cause__
            if not (isinstance(answer, HfHubHTTPError) and answer.response.status_code in (403, 404)):
                log.warning("Hugging Face cannot be reached, so %s is taken to have no %s.", model, name)
            return None
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise SetupError(
            f"Could not fetch {name} of {model} from Hugging Face ({cause}). "
            "Check the name and the network, or give a folder."
        ) from error
