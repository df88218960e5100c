"""Logits processors: a request's penalties, biases and grammar, as a function of its tokens so far.

Only the tokens travel between workers, and a processor built on any worker catches up from them. `build` may
run on any thread. After that, only the engine's thread uses the processor.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cluster.errors import InvalidRequest
from protos.worker_pb2 import Submit
from workers.kernels.race import EXTREME
from workers.sampling.penalties import Penalties, PenaltyTable

if TYPE_CHECKING:
    from workers.sampling.grammar import Bits, Grammar, Vocabulary


class LogitsProcessor:
    """A logit gains its bias, then loses its penalties, and is masked if the grammar forbids its token."""

    def __init__(self, submit: Submit, grammar: "Grammar | None") -> None:
        spec = submit.logits_processing
        factor = min(max(spec.repetition_penalty, 1 / EXTREME), EXTREME)
        self.penalties = Penalties(spec.presence_penalty, spec.frequency_penalty, factor, submit.answer_start)
        self._table: PenaltyTable | None = None  # Only `apply` needs it.
        self._least_length = submit.answer_start + spec.min_tokens
        biases = {token: min(max(bias, -EXTREME), EXTREME) for token, bias in spec.logit_bias.items()}
        # A grammar sees to min_tokens itself, because it may leave nothing but a stop id.
        bans = dict.fromkeys(submit.stop_ids if spec.min_tokens and not grammar else (), -math.inf)
        self._biases, self._early_biases = _pairs(biases), _pairs(biases | bans)
        self._grammar, self._followed = grammar, submit.answer_start
        self._allowed: Bits | None = None
        # Catching up and a grammar's first mask are the slow part, so the builder's thread does them.
        self.allowed_after(submit.token_ids)

    @property
    def has_grammar(self) -> bool:
        """A grammar is followed on the host, so each draw must wait to hear of the one before it."""
        return self._grammar is not None

    def biases_at(self, position: int) -> NDArray[np.int32]:
        """`[n, 2]`: distinct tokens, each with the bits of a float32. Banned tokens have a bias of -inf."""
        return self._early_biases if position < self._least_length else self._biases

    def allowed_after(self, tokens: Sequence[int]) -> "Bits | None":
        """The grammar's mask, if there is one. `tokens` may only grow. Raises InvalidRequest if it fails."""
        self._follow(tokens)
        if self._grammar and self._allowed is None:
            self._allowed = self._grammar.allowed(may_end=len(tokens) >= self._least_length)
        return self._allowed

    def forced_after(self, tokens: Sequence[int]) -> list[int]:
        """The tokens that a grammar leaves no choice of. `tokens` may only grow."""
        self._follow(tokens)
        return self._grammar.forced() if self._grammar else []

    def _follow(self, tokens: Sequence[int]) -> None:
        if self._grammar and len(tokens) > self._followed:
            for token in tokens[self._followed :]:
                self._grammar.add(token)
            self._followed, self._allowed = len(tokens), None

    def apply(self, logits: NDArray[np.float32], tokens: Sequence[int]) -> None:
        """Processes, in place and on the host, the row of logits that follows `tokens`."""
        pairs = self.biases_at(len(tokens))
        logits[pairs[:, 0]] += pairs[:, 1].view(np.float32)
        if self.penalties.active:
            self._table = self._table or PenaltyTable(self.penalties, tokens)
            self._table.penalize(logits, tokens)
        if (allowed := self.allowed_after(tokens)) is not None:
            forbidden = np.unpackbits(~allowed, count=len(logits), bitorder="little").view(np.bool_)
            np.putmask(logits, forbidden, -np.inf)


def _pairs(biases: dict[int, float]) -> NDArray[np.int32]:
    values = np.array(list(biases.values()), np.float32)
    return np.stack([np.array(list(biases), np.int32), values.view(np.int32)], axis=1)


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
