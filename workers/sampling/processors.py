"""Logits processors: a request's penalties, biases and grammar, as a function of its tokens so far.

Only the tokens travel between workers, and a processor built on any worker catches up from them. `build` may
run on any thread. After that, only the engine's thread uses the processor.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cluster.errors import InvalidRequest
from protos.worker_pb2 import Submit
from workers.sampling.penalties import Penalties

if TYPE_CHECKING:
    from workers.sampling.grammar import Bits, Grammar, Vocabulary

_NO_IDS = np.zeros(0, np.int32)


@dataclass(frozen=True, slots=True)
class LogitsUpdate:
    """The changes to one row of logits. Its arrays are valid until its processor is next called."""

    ids: NDArray[np.int32]  # [n] distinct
    terms: NDArray[np.float32]  # [n, 3]; see `penalties.BIAS`
    banned: NDArray[np.int32]
    allowed: "Bits | None"  # None is all


class LogitsProcessor:
    def __init__(self, submit: Submit, grammar: "Grammar | None") -> None:
        prompt = np.array(submit.token_ids[: submit.answer_start], np.int32)
        self._penalties = Penalties(submit.logits_processing, prompt)
        self._grammar = grammar
        self._stop_ids = np.array(submit.stop_ids, np.int32)
        self._least_length = submit.answer_start + submit.logits_processing.min_tokens
        self._length = submit.answer_start
        # Catching up and a grammar's first mask are the slow part, so the builder's thread does them.
        self._update: LogitsUpdate | None = self._advance(submit.token_ids)

    def update_after(self, tokens: Sequence[int]) -> LogitsUpdate:
        """The update for the next draw. `tokens` may only grow. Raises InvalidRequest if a grammar fails."""
        if self._update is None or len(tokens) > self._length:
            self._update = None  # A failure must not leave the previous update in place.
            self._update = self._advance(tokens)
        return self._update

    def _advance(self, tokens: Sequence[int]) -> LogitsUpdate:
        for token in tokens[self._length :]:
            self._penalties.add(token)
            if self._grammar:
                self._grammar.add(token)
        self._length = len(tokens)
        may_end = self._length >= self._least_length
        if self._grammar:
            return LogitsUpdate(*self._penalties.table(), _NO_IDS, self._grammar.allowed(may_end=may_end))
        return LogitsUpdate(*self._penalties.table(), _NO_IDS if may_end else self._stop_ids, None)


class LogitsProcessorFactory:
    """Builds one model's logits processors. If llguidance is missing, only grammars are refused."""

    def __init__(self, folder: Path, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._vocab_size = vocab_size
        # llguidance holds the GIL while it reads a vocabulary, though not while it compiles. Left until the
        # first grammar came, that would stall every stream for up to a second.
        loader = ThreadPoolExecutor(1, "vocabulary")
        self._vocabulary = loader.submit(_load_vocabulary, folder, vocab_size, eos_ids)
        loader.shutdown(wait=False)

    def build(self, submit: Submit) -> LogitsProcessor:
        """Blocks while a grammar compiles. Raises InvalidRequest."""
        self._check(submit)
        return LogitsProcessor(submit, self._compile(submit) if submit.logits_processing.grammar else None)

    def _check(self, submit: Submit) -> None:
        """Repeats the router's checks, because an id out of range would fail the whole step."""
        logits_processing = submit.logits_processing
        for ids in (submit.token_ids, submit.stop_ids, logits_processing.logit_bias):
            if max(ids, default=0) >= self._vocab_size:
                raise InvalidRequest("a token is outside the vocabulary")
        numbers = (
            logits_processing.presence_penalty,
            logits_processing.frequency_penalty,
            *logits_processing.logit_bias.values(),
        )
        if not all(map(math.isfinite, numbers)):
            raise InvalidRequest("penalties and biases must be finite")
        if not logits_processing.repetition_penalty > 0:
            raise InvalidRequest("repetition_penalty must be above 0", "repetition_penalty")
        if logits_processing.min_tokens and len(set(submit.stop_ids)) == self._vocab_size:
            raise InvalidRequest("min_tokens cannot be met when every token is a stop token", "min_tokens")

    def _compile(self, submit: Submit) -> "Grammar":
        if error := self._vocabulary.exception():
            raise InvalidRequest(f"this worker cannot follow a grammar: {error}")
        return self._vocabulary.result().compile(submit.logits_processing.grammar, frozenset(submit.stop_ids))


def _load_vocabulary(folder: Path, size: int, eos_ids: frozenset[int]) -> "Vocabulary":
    from workers.sampling.grammar import Vocabulary

    return Vocabulary(folder, size, eos_ids)
