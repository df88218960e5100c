"""The bytes that each token stands for, which are called its spelling."""

import codecs
import re
from collections.abc import Collection

import orjson
import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACE_EACH_BYTE = "baton-replace-each-byte"


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others in order from U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


def _replace_each_byte(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\ufffd" * (error.end - error.start), error.end


_BYTE_OF_LETTER = _byte_level_alphabet()
codecs.register_error(_REPLACE_EACH_BYTE, _replace_each_byte)


class Spellings(dict[int, bytes]):
    """The bytes of each token in the middle of a text, worked out on first use.

    A `hidden` token has no bytes, and neither has an id in the padding at the end of a model's vocabulary.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, hidden: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        steps = _step_names(orjson.loads(tokenizer.decoder.__getstate__())) if tokenizer.decoder else set()
        self._byte_level = "ByteLevel" in steps
        self._byte_fallback = "ByteFallback" in steps
        self.on_invalid_bytes = _REPLACE_EACH_BYTE if self._byte_fallback else "replace"

    def __missing__(self, token_id: int) -> bytes:
        token = self._tokenizer.id_to_token(token_id)
        spelling = self[token_id] = b"" if token is None or token_id in self._hidden else self._spell(token)
        return spelling

    def at_start(self, token_id: int) -> bytes:
        """The bytes of a token that begins a text, where SentencePiece models drop a space."""
        text = self._tokenizer.decode([token_id], skip_special_tokens=False)
        return self[token_id] if "\ufffd" in text else text.encode()

    def _spell(self, token: str) -> bytes:
        if self._byte_level and all(letter in _BYTE_OF_LETTER for letter in token):
            return bytes(_BYTE_OF_LETTER[letter] for letter in token)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        decoder = self._tokenizer.decoder
        after_a_letter = decoder.decode(["a", token]) if decoder else f"a {token}"
        return after_a_letter[1:].encode()


def _step_names(decoder: dict) -> set[str]:
    return {decoder["type"]}.union(*map(_step_names, decoder.get("decoders", [])))
