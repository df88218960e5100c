"""Running a draft model or an EAGLE-3 head beside the model that is served, which is their target.

A drafter's KV lies in the target's pages, so it follows every step. Before a step with proposals it fills
them in, one position at a time, and none of them visits the host. It draws with the target's seed and
positions, so a sampled request accepts a proposal wherever the two models nearly agree.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from cluster.model.spec import ModelSpec
from workers.kernels.upload import upload
from workers.models.eagle3 import Eagle3
from workers.runner.batch import NO_INTS, ForwardBatch, Ints, decode_batch
from workers.runner.forward_pass import ForwardPass
from workers.runner.options import RunnerOptions
from workers.sampling.draw import Draw
from workers.speculation.verification import Chains, LateInputs

# (logits, their draws, the shifts of those) -> the tokens, on every rank
DrawTokens = Callable[[Tensor, Sequence[Draw], Tensor | None], Tensor]


class Drafter(ABC):
    """Every rank makes the same calls. `spec` is the target's."""

    def __init__(self, run: ForwardPass, spec: ModelSpec, options: RunnerOptions) -> None:
        self.model, self.run, self._spec, self._page_size = run.model, run, spec, options.page_size

    def propose(
        self, batch: ForwardBatch, chains: Chains, draws: Sequence[Draw], late: LateInputs, draw: DrawTokens
    ) -> None:
        """Writes the proposals into `late.token_ids`."""
        for ahead in range(chains.proposed.max()):
            live = np.flatnonzero(chains.proposed > ahead)
            rows = chains.first[live] + ahead
            [places] = upload([rows], late.token_ids.device)
            own = late.select(places)
            logits = self.logits(self._predict(batch, live, rows, own, ahead))
            later = [Draw(draws[i].sampling, draws[i].position + ahead) for i in live.tolist() if draws]
            late.token_ids[places + 1] = draw(logits, later, own.shifts)

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the target's vocabulary. Models of one family pad theirs to different sizes."""
        logits = self.model.logits(hidden)
        missing = self._spec.vocab_size - logits.shape[1]
        return F.pad(logits, (0, missing), value=-math.inf) if missing else logits

    @abstractmethod
    def follow(self, batch: ForwardBatch, late: LateInputs, drawn: Tensor, last: Tensor | None) -> None:
        """Writes its KV for a step that the target has run.

        `drawn` has a token for each sample row. With proposals, `last` is each draw's last row that counts.
        """

    @abstractmethod
    def _predict(
        self, batch: ForwardBatch, live: np.ndarray, rows: Ints, own: LateInputs, ahead: int
    ) -> Tensor:
        """The hidden states that predict the tokens after `rows`, which belong to the draws `live`."""

    def _decodes(self, batch: ForwardBatch, rows: Ints) -> ForwardBatch:
        return decode_batch(batch, rows, batch.token_ids[rows], batch.positions[rows], self._page_size)


class ModelDrafter(Drafter):
    def follow(self, batch: ForwardBatch, late: LateInputs, drawn: Tensor, last: Tensor | None) -> None:
        self.run(replace(batch, sample_rows=NO_INTS, logprob_rows=NO_INTS), self._readable(late))

    def _predict(
        self, batch: ForwardBatch, live: np.ndarray, rows: Ints, own: LateInputs, ahead: int
    ) -> Tensor:
        return self.run(self._decodes(batch, rows), self._readable(own))

    def _readable(self, late: LateInputs) -> LateInputs:
        assert self._spec.draft
        return late._replace(token_ids=late.token_ids.clamp(max=self._spec.draft.vocab_size - 1))


class Eagle3Drafter(Drafter):
    """The head's entry for a position takes the target's hidden states there, and the token after it.

    So the last entry of a cached prefix may come from another request's next token. That can cost a proposal,
    and cannot change an answer.
    """

    model: Eagle3

    def __init__(self, run: ForwardPass, spec: ModelSpec, options: RunnerOptions) -> None:
        super().__init__(run, spec, options)
        # The head's output for each draw: from the previous step, and then for its latest proposal.
        self._states = self.model.inputs.new_zeros(options.max_batch_size, self.model.hidden_size)

    def follow(self, batch: ForwardBatch, late: LateInputs, drawn: Tensor, last: Tensor | None) -> None:
        successors = np.roll(batch.token_ids, -1)
        successors[np.setdiff1d(batch.query_starts[1:] - 1, batch.sample_rows)] = batch.successors
        token_ids, sample_rows = upload([successors, batch.sample_rows], drawn.device)
        token_ids[sample_rows] = drawn
        self.model.read_target(len(token_ids))
        states = self.run(replace(batch, logprob_rows=NO_INTS), late._replace(token_ids=token_ids))
        states = states if last is None else states[last]
        self._states[: len(states)] = states

    def _predict(
        self, batch: ForwardBatch, live: np.ndarray, rows: Ints, own: LateInputs, ahead: int
    ) -> Tensor:
        earlier, places = upload([batch.earlier_draws, live.astype(np.int32)], self._states.device)
        if ahead:
            self.model.inputs[: len(live)] = self._states[places]
            self._states[places] = self.run(self._decodes(batch, rows - 1), own)
        else:
            self._states[: len(earlier)] = self._states[earlier]
        return self._states[places]


def drafter_for(run: ForwardPass, spec: ModelSpec, options: RunnerOptions) -> Drafter:
    return (Eagle3Drafter if isinstance(run.model, Eagle3) else ModelDrafter)(run, spec, options)
