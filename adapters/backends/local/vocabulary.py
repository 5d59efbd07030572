"""Converts between text and a model's tokens."""

import hashlib
import re
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from agentspec.adapters.backends.local.notations import markers_in
from agentspec.core.errors import SetupError

# A noncharacter, which Unicode reserves for a program's own use.
_BREAK = "\ufdd0"
_SURROGATES = re.compile("[\ud800-\udfff]")
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, name: str, tokenizer: Tokenizer, markup: str = "", template: str = "") -> None:
        """Read the spelling of every token from a tokenizer.

        Control tokens have no text in a reply, except those in its `markup`. Any marker in the `template`'s text counts
        as a role marker, whether or not the tokenizer calls it special.
        """
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        # Control tokens are matched before this step, so a break inside one leaves it plain text.
        steps = [pre_tokenizers.Split(_BREAK, "removed"), self._tokenizer.pre_tokenizer]
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])

        added = tokenizer.get_added_tokens_decoder()
        controls = {number: token.content for number, token in added.items() if token.special}
        self._added = {token.content: number for number, token in added.items()}
        self._controls = controls.keys()
        self._hidden = {number for number, text in controls.items() if text not in markup}
        self._hidden_controls = _any_of(controls[number] for number in self._hidden)
        shaped = [token.content for token in added.values() if markers_in(token.content) == [token.content]]
        roles = {text for text in shaped if text in template and text not in markup} | set(controls.values())
        self._role_markers = _any_of(roles)
        self._markers = _any_of(roles | {text for text in shaped if text in markup})

        decoder = repr(tokenizer.decoder)
        self.spaced_start = "ByteLevel" not in decoder
        """SentencePiece begins a text with a space that is not part of it."""
        if self.spaced_start and "▁" not in decoder:
            raise SetupError(f"{name} has a tokenizer that is neither byte-level BPE nor SentencePiece: {decoder}")
        self._bytes = {
            number: _sentencepiece_bytes(piece) if self.spaced_start else _byte_level_bytes(piece)
            for piece, number in tokenizer.get_vocab(with_added_tokens=False).items()
            if number not in added
        }
        for number, token in added.items():
            # Gemma's runs of spaces are added tokens, in SentencePiece's spelling.
            spaces = self.spaced_start and set(token.content) == {"▁"}
            self._bytes[number] = _sentencepiece_bytes(token.content) if spaces else token.content.encode()

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self._bytes.items())).encode()).hexdigest()

    def agrees_with(self, other: "Vocabulary") -> bool:
        """Return whether the tokens that both have are spelled alike, control tokens apart."""
        shared = (self._bytes.keys() & other._bytes.keys()) - self._hidden - other._hidden
        return all(self._bytes[token] == other._bytes[token] for token in shared)

    def as_plain_text(self, value: Any, keep_markup: bool = False) -> Any:
        """Return a copy of a JSON value in which no string can spell a marker, and so forge a turn.

        `keep_markup` spares the markers of reasoning and calls that are not control tokens.
        """
        if isinstance(value, str):
            markers = self._role_markers if keep_markup else self._markers
            return markers.sub(_broken, value)
        if isinstance(value, dict):
            return dict(self.as_plain_text([[key, item] for key, item in value.items()], keep_markup))
        if isinstance(value, list):
            return [self.as_plain_text(item, keep_markup) for item in value]
        return value

    def role_markers_in(self, text: str) -> list[int]:
        """Return the tokens of a text that mark turns, and are no part of a reply."""
        markers = [self._added[marker] for marker in self._role_markers.findall(text)]
        return [token for token in markers if token in self._hidden or token not in self._controls]

    def has_token(self, text: str) -> bool:
        return self._tokenizer.token_to_id(text) is not None

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.spelling, tokens)).decode(errors="replace")

    def encode(self, text: str) -> list[int]:
        # The batch form releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([_SURROGATES.sub("\ufffd", text)], add_special_tokens=False)
        return list(encoding.ids)

    def encode_document(self, text: str) -> list[int]:
        """Encode a text that has no template, after the tokens with which the model expects a text to begin."""
        (encoding,) = self._tokenizer.encode_batch_fast([_SURROGATES.sub("\ufffd", text)], add_special_tokens=True)
        tokens = list(encoding.ids)
        # The text may spell the first of them itself.
        doubled = len(tokens) > 1 and encoding.special_tokens_mask[0] and tokens[0] == tokens[1]
        return tokens[1:] if doubled else tokens

    def encode_within(self, text: str) -> list[int]:
        """Encode as plain text in the middle of a reply, where SentencePiece adds no space."""
        tokens = self.encode(self._hidden_controls.sub(_broken, text))
        raw = _SURROGATES.sub("\ufffd", text).encode()
        if b"".join(map(self.spelling, tokens)) == raw:
            return tokens
        return self._longest_first(raw)

    def _longest_first(self, raw: bytes) -> list[int]:
        tokens = []
        while raw:
            piece = next((raw[:size] for size in range(32, 0, -1) if raw[:size] in self._by_spelling), raw[:1])
            if piece in self._by_spelling:
                tokens.append(self._by_spelling[piece])
            raw = raw[len(piece) :]
        return tokens

    @cached_property
    def _by_spelling(self) -> dict[bytes, int]:
        return {spelling: token for token, spelling in sorted(self._bytes.items()) if token not in self._hidden}

    def spelling(self, token: int) -> bytes:
        """Return a token's bytes, which may be part of a character. Rows that only pad the embedding have none."""
        return self._bytes.get(token, b"")

    def visible_spelling(self, token: int) -> bytes:
        return b"" if token in self._hidden else self.spelling(token)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def as_text(marker: str) -> str:
    """Return a marker in a form that neither a template nor the tokenizer takes for one."""
    return marker[0] + _BREAK + marker[1:]


def _broken(marker: re.Match[str]) -> str:
    return as_text(marker[0])


def _sentencepiece_bytes(piece: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return bytes(map(_byte_alphabet().__getitem__, piece))
    except KeyError:  # the decoder takes such a piece as plain text
        return piece.encode()


@cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others in order from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + rank): byte for rank, byte in enumerate(others)}
