"""Following a grammar token by token, with llguidance. Only this module imports it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from cluster.errors import InvalidRequest

Bits = NDArray[np.uint8]  # Token i is bit i % 8 of byte i // 8. Padded to whole 32-bit words.
LONGEST_REASON = 300


class Vocabulary:
    """A model's tokens as llguidance knows them. Ids that only pad the model's head match nothing."""

    def __init__(self, folder: Path, size: int, eos_ids: frozenset[int]) -> None:
        self.size, self._eos_ids = size, eos_ids
        self._tokenizer = LLTokenizer(_tokenizer_json(folder), eos_token=sorted(self._eos_ids))
        self._text_bits = self.bits(range(min(size, self._tokenizer.vocab_size))) & ~self.bits(self._eos_ids)

    def compile(self, source: str, stop_ids: frozenset[int]) -> "Grammar":
        """Releases the GIL while it compiles. A bad grammar fails at its first `allowed`."""
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        # A request that ignores the end of the sequence fills the rest of its length with it.
        return Grammar(self, matcher, stop_ids or self._eos_ids)

    def bits(self, ids: Iterable[int]) -> Bits:
        members = np.zeros(-(-self.size // 32) * 32, np.bool_)
        members[list(ids)] = True
        return np.packbits(members, bitorder="little")

    def text_bits(self, mask: bytes) -> Bits:
        """One of llguidance's masks at the model's size, and without the end of the sequence."""
        count = len(self._text_bits)
        return np.frombuffer(mask.ljust(count, b"\0"), np.uint8, count) & self._text_bits


def _tokenizer_json(folder: Path) -> str:
    if (folder / "tokenizer.json").is_file():
        return (folder / "tokenizer.json").read_text("utf-8").lstrip()
    from transformers import AutoTokenizer  # It converts a tokenizer.model, as it does for the router.

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    return tokenizer.backend_tokenizer.to_str()


class Grammar:
    """One answer's place in its grammar. Once the grammar has failed, every `allowed` raises."""

    def __init__(self, vocabulary: Vocabulary, matcher: LLMatcher, end_ids: frozenset[int]) -> None:
        self._vocabulary, self._matcher = vocabulary, matcher
        self._end_ids, self._ends = end_ids, vocabulary.bits(end_ids)
        self._ended = False

    def add(self, token: int) -> None:
        self._ended = self._ended or token in self._end_ids
        if not self._ended:
            self._matcher.consume_token(token)

    def forced(self) -> list[int]:
        """Empty once the grammar has failed. A tokenizer may have more tokens than its model."""
        tokens = [] if self._ended else self._matcher.compute_ff_tokens()
        return tokens if max(tokens, default=0) < self._vocabulary.size else []

    def allowed(self, *, may_end: bool) -> Bits:
        """Returns at least one token that may come next. A complete grammar may end despite `may_end`."""
        if self._ended:
            return self._ends
        fitting = self._vocabulary.text_bits(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split())[:LONGEST_REASON]
            raise InvalidRequest(f"the grammar cannot be followed: {reason}")
        onward = fitting & ~self._ends
        if self._matcher.is_accepting() and (may_end or not onward.any()):
            return onward | self._ends
        if onward.any():
            return onward
        if fitting.any():  # The grammar needs one of the client's own stop ids, which cuts the answer short.
            return fitting
        raise InvalidRequest("the grammar cannot be followed: no token of this model fits it")
