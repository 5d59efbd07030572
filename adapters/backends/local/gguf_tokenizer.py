"""Builds a tokenizer, with its chat templates, from a GGUF file's metadata."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS, convert_gguf_tokenizer

from agentspec.core.errors import SetupError
from agentspec.engine.checkpoint import ELSEWHERE
from agentspec.engine.gguf.checkpoint import GgufCheckpoint

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

# A file names its pre-tokenizer, and the name stands for these traits too.
_LLAMA3_LIKE = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "tekken")
"""These begin a text with BOS unless the file says otherwise."""
_WHOLE_WORDS_FIRST = (*_LLAMA3_LIKE, "smaug-bpe")
"""These take a word that is in the vocabulary as one token, whatever the merges would make of it."""
_NFC = ("qwen2", "deepseek-r1-qwen")
_SINGLE_DIGITS = ("smollm", "starcoder", "refact")


def read_gguf_tokenizer(checkpoint: GgufCheckpoint) -> Any:
    """Return a transformers tokenizer, or refuse a kind of tokenizer that we cannot rebuild."""
    metadata = checkpoint.metadata
    stated = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    kind = stated.get("model")
    if kind not in ("gpt2", "llama"):
        raise SetupError(f"{checkpoint.name} has a tokenizer of the kind {kind}, which cannot be read. {ELSEWHERE}")
    if stated.get("pre") == "pixtral":  # transformers takes it for Llama 3's
        stated["pre"] = "tekken"
    try:
        texts = stated["tokens"]
        roles = {role: texts[stated[f"{key}_token_id"]] for role, key in _ROLES.items() if f"{key}_token_id" in stated}
        if kind == "gpt2":
            backend = _byte_level(checkpoint.name, stated)
        else:
            backend = _sentencepiece(metadata["general.architecture"], stated, metadata.get(_TEMPLATE, ""))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_templates(metadata), **roles)
    except SetupError:
        raise
    except Exception as error:  # tokenizers raises a bare Exception
        raise SetupError(f"{checkpoint.name} has a tokenizer that cannot be read: {error!r}") from error
    adds_bos = stated.get("add_bos_token", kind == "llama" or stated.get("pre") in _LLAMA3_LIKE)
    start = [("BOS", stated["bos_token_id"])] if adds_bos and "bos_token" in roles else []
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="BOS $A" if start else "$A", special_tokens=start
    )
    return tokenizer


def _byte_level(name: str, stated: dict[str, Any]) -> Tokenizer:
    """Build byte-level BPE.

    transformers' version takes an unknown pre-tokenizer for GPT-2's, drops control tokens that are not ASCII, and
    lacks the traits above.
    """
    family = stated.get("pre")
    pre_tokenizer = _pre_tokenizer(name, family)
    tokens = _used_tokens(stated)
    vocabulary = {text: number for number, (text, _) in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in stated["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=family in _WHOLE_WORDS_FIRST))
    if family in _NFC:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(text, special=kind == TokenType.CONTROL, normalized=False)
            for text, kind in tokens
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    return tokenizer


def _pre_tokenizer(name: str, family: str | None) -> pre_tokenizers.PreTokenizer:
    if family in GGUF_PRE_TOKENIZER_SPLITS:
        split = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[family]), "isolated")
        return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if family in _SINGLE_DIGITS:
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt2])
    if family == "gpt-2":
        return gpt2
    # A guess would give other tokens than the model was trained on, and no error.
    raise SetupError(f"{name} has the pre-tokenizer {family}, which is not known. Use the model's safetensors.")


def _sentencepiece(architecture: str, stated: dict[str, Any], template: str) -> Tokenizer:
    tokens = _used_tokens(stated)
    description = {
        "tokenizer_type": "llama",
        "tokens": [text for text, _ in tokens],
        "token_type": [kind for _, kind in tokens],
        "scores": stated["scores"][: len(tokens)],
    }
    tokenizer: Tokenizer = convert_gguf_tokenizer(architecture, description)[0]
    # Mistral's templates write the space after a control token themselves. Llama 2's leave it to the tokenizer.
    is_mistral = "[INST]" in template and "<<SYS>>" not in template
    adds_space = stated.get("add_space_prefix", True)
    if architecture == "llama" and not (is_mistral and adds_space):
        prefix = [normalizers.Prepend("▁")] if adds_space else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = None
    if architecture == "phi3":
        # Phi-3's markers of turns take the white space that follows them, which the file does not say.
        markers = [text for text, kind in tokens if kind == TokenType.CONTROL and text.startswith("<|")]
        stripping = [text for text in markers if text != "<|endoftext|>"]
        tokenizer.add_special_tokens([AddedToken(text, rstrip=True, normalized=False) for text in stripping])
    return tokenizer


def _used_tokens(stated: dict[str, Any]) -> list[tuple[str, int]]:
    """List each token's text and type, without the names that were made up for rows that only pad the embedding."""
    tokens = list(zip(stated["tokens"], stated["token_type"], strict=True))
    while tokens[-1][0] == f"[PAD{len(tokens) - 1}]":
        tokens.pop()
    return tokens


def _templates(metadata: dict[str, Any]) -> dict[str, str] | None:
    named = {name: metadata[f"{_TEMPLATE}.{name}"] for name in metadata.get(f"{_TEMPLATE}s", [])}
    if _TEMPLATE in metadata:
        named["default"] = metadata[_TEMPLATE]
    return named or None
