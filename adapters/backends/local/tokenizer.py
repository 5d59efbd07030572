"""Reads a checkpoint's tokenizer and chat templates, and checks that they can be trusted."""

import itertools
import json
from contextlib import suppress
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.core.errors import SetupError
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.gguf.checkpoint import GgufCheckpoint

_SAMPLE = 'Hello there, it is 12:45.\n\n    {"path": "a_b.txt"}'
_PIECES = ("word", "Word", "7", "2345", " ", "   ", "\n", "\n\n", "\r\n", "\t", ".", '"}', "'s", "é", "e\u0301", "猫")
"""One of each kind of text that a pre-tokenizer tells apart. Two tokenizers are compared on every pair of them."""


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    """Return transformers' tokenizer for the model if it agrees with tokenizer.json, and otherwise the file's own.

    `AutoTokenizer` builds the class that the config names around the file's vocabulary. Where that class is
    wrong, as in DeepSeek-R1-Distill-Llama, the result may lose every space and give no error. SmolLM2's class
    leaves out the rule for digits, and so splits the white space before a number differently.
    """
    if isinstance(checkpoint, GgufCheckpoint):
        return _from_gguf(checkpoint)
    path = checkpoint.folder / "tokenizer.json"
    if not path.is_file():
        raise SetupError(f"{checkpoint.name} has no tokenizer.json. Save its tokenizer with transformers.")
    try:
        wanted = _round_trips(Tokenizer.from_file(str(path)))
        with suppress(Exception):  # a wrong class may also fail outright
            tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
            if _round_trips(tokenizer.backend_tokenizer) == wanted:
                return tokenizer
        return PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)
    except Exception as error:  # tokenizers raises a bare Exception
        raise SetupError(f"{checkpoint.name} has a tokenizer that cannot be read: {error}") from error


def _from_gguf(checkpoint: GgufCheckpoint) -> Any:
    try:
        from agentspec.adapters.backends.local.gguf_tokenizer import read_gguf_tokenizer
    except ImportError as error:
        raise SetupError(f"A GGUF's tokenizer needs a newer transformers ({error}). Install 5.27 or later.") from error
    return read_gguf_tokenizer(checkpoint)


def _round_trips(tokenizer: Tokenizer) -> tuple[list[list[int]], list[str]]:
    """Return the tokens of the texts that tokenizers are compared on, and what those tokens decode to."""
    pairs = [f"x{first}{second}x" for first, second in itertools.product(_PIECES, repeat=2)]
    tokens = [tokenizer.encode(text, add_special_tokens=False).ids for text in (_SAMPLE, *pairs)]
    return tokens, [tokenizer.decode(one) for one in tokens]


def check_round_trip(name: str, vocabulary: Vocabulary) -> None:
    back = vocabulary.decode(vocabulary.encode(_SAMPLE))
    if back.removeprefix(" ") != _SAMPLE:
        raise SetupError(f"{name} has a tokenizer that does not give text back: {_SAMPLE!r} comes out as {back!r}.")


def template_sources(checkpoint: Checkpoint, tokenizer: Any) -> tuple[str, str]:
    """Return the chat template for requests without tools, and the one for requests with them."""
    found = tokenizer.chat_template or _processor_template(checkpoint)
    named = found if isinstance(found, dict) else {"default": found}
    plain = named.get("default") or named.get("tool_use")
    if not found:
        raise SetupError(f"{checkpoint.name} has no chat template. Use the model's Instruct or Chat version.")
    if not isinstance(plain, str):
        raise SetupError(f"{checkpoint.name} has no chat template named default or tool_use, only {', '.join(named)}.")
    return plain, named.get("tool_use") or plain


def _processor_template(checkpoint: Checkpoint) -> Any:
    """Models that also read images may keep their template here alone."""
    path = checkpoint.folder / "chat_template.json"
    if not path.is_file():
        return None
    try:
        found = json.loads(path.read_bytes())["chat_template"]
        if isinstance(found, list):
            return {entry["name"]: entry["template"] for entry in found}
        return found
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{checkpoint.name} has a chat_template.json that cannot be read: {error!r}") from error
