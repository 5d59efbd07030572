"""Finds a model's files: on disk, or on the Hugging Face Hub."""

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
from agentspec.engine.gguf.files import models_among, open_gguf
from agentspec.engine.gguf.hub import open_on_hub, split_reference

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
    """Open a model by path or by Hugging Face id, fetching everything but the weights."""
    path = Path(model).expanduser()
    if path.is_dir():
        return _in_folder(model, path)
    if path.is_file():
        return open_gguf(model, path)
    repository, wanted = split_reference(model)
    if model.startswith((".", "/", "~")) or (model.endswith(".gguf") and not wanted):
        raise SetupError(
            f"{model} is not a folder or a file. Give a folder that holds config.json, a GGUF file, "
            "or a Hugging Face id."
        )
    config = None if wanted else _fetch(repository, "config.json")
    if config is None:
        return _gguf_on_hub(model)
    checkpoint = Checkpoint.open(model, config.parent)
    for name in _DESCRIPTION_FILES[1:]:
        _fetch(model, name, revision=config.parent.name, optional=True)
    return checkpoint


def fetch_weights(checkpoint: Checkpoint) -> None:
    if not Path(checkpoint.name).expanduser().exists():
        repository, _ = split_reference(checkpoint.name)
        for name in checkpoint.weight_files():
            _fetch(repository, name, revision=checkpoint.folder.name)


def _in_folder(model: str, folder: Path) -> Checkpoint:
    """Open a folder's safetensors if it has them, and otherwise its one GGUF model."""
    found = models_among(path.name for path in folder.glob("*.gguf"))
    if not found or any(folder.glob("*.safetensors")):
        return Checkpoint.open(model, folder)
    if len(found) > 1:
        raise SetupError(f"{model} holds several GGUF models. Give the path of one: {', '.join(found)}.")
    return open_gguf(model, folder / found[0])


def _gguf_on_hub(model: str) -> Checkpoint:
    repository, _ = split_reference(model)
    try:
        return open_on_hub(model)
    except SetupError:
        raise
    except Exception as error:  # the HTTP client's errors share no base with the Hub's
        raise _hub_failure(repository, "the GGUF files", error) from error


def _fetch(model: str, name: str, revision: str | None = None, *, optional: bool = False) -> Path | None:
    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except (HFValidationError, HfHubHTTPError, OSError) as error:
        if optional and isinstance(error, LocalEntryNotFoundError):
            # Mirrors answer for an absent file with a bare 403 or 404.
            answer = error.__cause__
            if not (isinstance(answer, HfHubHTTPError) and answer.response.status_code in (403, 404)):
                log.warning("Hugging Face cannot be reached, so %s is taken to have no %s.", model, name)
            return None
        raise _hub_failure(model, name, error) from error


def _hub_failure(model: str, wanted: str, error: Exception) -> SetupError:
    if isinstance(error, GatedRepoError):
        return SetupError(f"{model} is gated. Accept its terms on huggingface.co, then set HF_TOKEN.")
    if isinstance(error, RepositoryNotFoundError | HFValidationError):
        return SetupError(
            f"{model} is neither a folder nor a model on Hugging Face. Check the spelling, "
            "or set HF_TOKEN if it is private."
        )
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return SetupError(
        f"Could not fetch {wanted} of {model} from Hugging Face ({cause}). "
        "Check the name and the network, or give a folder."
    )
