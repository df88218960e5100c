"""What a request does to its logits, as a function of its tokens so far.

Nothing but those tokens travels between workers: a steerer built anywhere catches up from them. `build` may
run on any thread; after that a steerer belongs to the engine's.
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
from workers.runner.batch import NO_INTS, Ints
from workers.sampling.penalties import Penalties

if TYPE_CHECKING:
    from workers.sampling.grammar import Bits, Grammar, Vocabulary


@dataclass(frozen=True, slots=True)
class LogitsUpdate:
    """The changes to one row of logits. Its arrays are valid until its steerer is next called."""

    ids: Ints  # [n] distinct
    terms: NDArray[np.float32]  # [n, 3]; see `penalties.BIAS`
    banned: Ints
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
        self._edit: LogitsUpdate | None = self._advance(submit.token_ids)

    def edit(self, tokens: Sequence[int]) -> LogitsUpdate:
        """For the draw after `tokens`, which only ever grow. Raises InvalidRequest if the grammar fails."""
        if self._edit is None or len(tokens) > self._length:
            self._edit = None  # A failure must not leave the last position's behind.
            self._edit = self._advance(tokens)
        return self._edit

    def _advance(self, tokens: Sequence[int]) -> LogitsUpdate:
        for token in tokens[self._length :]:
            self._penalties.add(token)
            if self._grammar:
                self._grammar.add(token)
        self._length = len(tokens)
        may_end = self._length >= self._least_length
        if self._grammar:
            return LogitsUpdate(*self._penalties.table(), NO_INTS, self._grammar.allowed(may_end=may_end))
        return LogitsUpdate(*self._penalties.table(), NO_INTS if may_end else self._stop_ids, None)


class LogitsProcessorFactory:
    """Builds steerers for one model. A worker that cannot follow grammars still serves everything else."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        # llguidance holds the GIL while it reads a vocabulary, though not while it compiles. Left until the
        # first grammar came, that would stall every stream for up to a second.
        loader = ThreadPoolExecutor(1, "vocabulary")
        self._vocabulary = loader.submit(_load_vocabulary, folder, vocab_size)
        loader.shutdown(wait=False)

    def build(self, submit: Submit) -> LogitsProcessor:
        """Blocks while a grammar compiles. Raises InvalidRequest."""
        self._check(submit)
        return LogitsProcessor(submit, self._compile(submit) if submit.logits_processing.grammar else None)

    def _check(self, submit: Submit) -> None:
        """The router has done so too, but an id out of range would fail the whole step."""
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


def _load_vocabulary(folder: Path, size: int) -> "Vocabulary":
    from workers.sampling.grammar import Vocabulary

    return Vocabulary(folder, size)
