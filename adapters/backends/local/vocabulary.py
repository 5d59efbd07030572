"""Between text and a model's tokens."""

import hashlib
import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from agentspec.core.errors import SetupError

# A noncharacter, which Unicode reserves for a program's own use.
_BREAK = "\ufdd0"
_SURROGATES = re.compile("[\ud800-\udfff]")
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, name: str, tokenizer: Tokenizer, shown: Collection[str] = ()) -> None:
        """Control tokens have no text in a reply, except those in `shown`."""
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        # Control tokens are matched before this step, so a break inside one leaves it plain text.
        steps = [pre_tokenizers.Split(_BREAK, "removed"), self._tokenizer.pre_tokenizer]
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])

        added = tokenizer.get_added_tokens_decoder()
        controls = {number: token.content for number, token in added.items() if token.special}
        self._controls = re.compile("|".join(map(re.escape, controls.values())) or "(?!)")
        self._hidden = {number for number, text in controls.items() if text not in shown}
        self._hidden_controls = re.compile("|".join(re.escape(controls[number]) for number in self._hidden) or "(?!)")

        decoder = repr(tokenizer.decoder)
        self.spaced_start = "ByteLevel" not in decoder
        """SentencePiece begins a text with a space that is not part of it."""
        if self.spaced_start and "▁" not in decoder:
            raise SetupError(f"{name} has a tokenizer that is neither byte-level BPE nor SentencePiece: {decoder}")
        alphabet = _byte_alphabet()
        self._bytes = {
            number: _sentencepiece_bytes(piece) if self.spaced_start else bytes(map(alphabet.__getitem__, piece))
            for piece, number in tokenizer.get_vocab(with_added_tokens=False).items()
            if number not in added
        }
        self._bytes |= {number: token.content.encode() for number, token in added.items()}

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self._bytes.items())).encode()).hexdigest()

    def agrees_with(self, other: "Vocabulary") -> bool:
        """Whether the tokens that both have are spelled alike, control tokens apart."""
        shared = (self._bytes.keys() & other._bytes.keys()) - self._hidden - other._hidden
        return all(self._bytes[token] == other._bytes[token] for token in shared)

    def as_plain_text(self, value: Any) -> Any:
        """A copy of a JSON value in which no string can spell a control token, and so forge a turn."""
        if isinstance(value, str):
            return self._controls.sub(_broken, value)
        if isinstance(value, dict):
            return {self.as_plain_text(key): self.as_plain_text(item) for key, item in value.items()}
        return [self.as_plain_text(item) for item in value] if isinstance(value, list) else value

    def encode(self, text: str) -> list[int]:
        # The batch form releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([_SURROGATES.sub("\ufffd", text)], add_special_tokens=False)
        return list(encoding.ids)

    def encode_within(self, text: str) -> list[int]:
        """As plain text in the middle of a reply, where SentencePiece adds no space."""
        tokens = self.encode(self._hidden_controls.sub(_broken, text))
        if b"".join(map(self.spelling, tokens)) == (raw := _SURROGATES.sub("\ufffd", text).encode()):
            return tokens
        return self._longest_first(raw)

    def _longest_first(self, raw: bytes) -> list[int]:
        tokens = []
        while raw:
            piece = next((raw[:size] for size in range(32, 0, -1) if raw[:size] in self._by_spelling), raw[:1])
            tokens += [self._by_spelling[piece]] if piece in self._by_spelling else []
            raw = raw[len(piece) :]
        return tokens

    @cached_property
    def _by_spelling(self) -> dict[bytes, int]:
        return {spelling: token for token, spelling in sorted(self._bytes.items()) if token not in self._hidden}

    def spelling(self, token: int) -> bytes:
        """May be part of a character. Rows that only pad the embedding have none."""
        return self._bytes.get(token, b"")

    def visible_spelling(self, token: int) -> bytes:
        return b"" if token in self._hidden else self.spelling(token)


def _broken(control: re.Match[str]) -> str:
    return control[0][0] + _BREAK + control[0][1:]


def _sentencepiece_bytes(piece: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others in order from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + rank): byte for rank, byte in enumerate(others)}
