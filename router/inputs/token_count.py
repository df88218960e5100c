"""Refusing a text with too many tokens, without tokenising all of it."""

from router.inputs import validation
from router.inputs.tokenizer import ModelTokenizer

SLICE_CHARS = 32 * 1024
# A cut through a word or a special token makes a few more tokens than the whole text has there.
MAX_EXTRA_TOKENS_A_CUT = 64


def check_token_count(tokenizer: ModelTokenizer, field: str, text: str) -> None:
    """Counts a slice at a time, and stops as soon as the text is sure to be over the limit or under it.

    A text that passes may still be slightly over, so the caller must check its exact length.
    """
    at_least, bytes_left = 0, _size(text)
    for start in range(0, len(text), SLICE_CHARS):
        if at_least + bytes_left <= validation.MAX_TOKENS_IN_ALL:  # A token is at least a byte long.
            return
        piece = text[start : start + SLICE_CHARS]
        at_least += len(tokenizer.encode(piece, add_special_tokens=False)) - MAX_EXTRA_TOKENS_A_CUT
        bytes_left -= _size(piece)
        validation.check_tokens_in_all(field, at_least)


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
