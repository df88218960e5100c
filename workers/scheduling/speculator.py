"""Adding proposals to a step: the scheduler's side of speculative decoding.

A proposal takes a batch slot that no request needs. The scheduler goes on as if none were accepted, and
counts each one in only when it is, so the KV of a rejected one is never published or sent.
"""

from collections.abc import Callable

from cluster.control.counters import Counters
from workers.kv_cache.page_pool import PagePool
from workers.scheduling.plan import Proposals, Run, StepPlan
from workers.scheduling.sequence import Sequence
from workers.speculation.budget import StepCosts, spend
from workers.speculation.proposer import Proposal, Proposer

# A guess at the share of a GPU's step that is lost when the next one cannot be planned meanwhile.
COST_OF_WAITING = 0.2


class Speculator:
    """Without a `proposer` it proposes nothing."""

    def __init__(
        self, proposer: Proposer | None, pool: PagePool, batch_slots: int, counters: Counters
    ) -> None:
        self._proposer, self._pool, self._batch_slots, self._counters = proposer, pool, batch_slots, counters
        self._steps_overlap = False
        self.costs = StepCosts(batch_slots, drafts=bool(proposer and proposer.drafts))

    def propose(self, decodes: list[Run], pages_suffice: Callable[[], bool]) -> Proposals:
        """For a step with no prompt, since a prompt leaves the device no idle arithmetic.

        A sequence with a logits processor makes the next step wait if it is in the result. It needs every
        token so far, so it may be there with no proposal, only to get one in that next step.
        """
        spare_slots = self._batch_slots - len(decodes)
        if not (self._proposer and decodes and spare_slots and pages_suffice()):
            return {}
        # Proposals for background sequences would slow the others.
        streams = [sequence for sequence, _ in decodes if sequence.background == decodes[0][0].background]
        self._steps_overlap |= streams[0].pending
        offers = [
            Proposal(ids, odds[: self._room_after(stream)] if odds else odds)
            for stream, (ids, odds) in zip(streams, self._proposer.propose(streams), strict=True)
        ]
        counts = spend(offers, len(decodes), spare_slots, self.costs)
        chosen = [each for each in zip(streams, offers, counts, strict=True) if each[2]]
        if self._steps_overlap and not _waiting_pays(chosen, streams):
            chosen = [each for each in chosen if not each[0].processor]
        proposals = {}
        for stream, offer, wanted in chosen:
            count = 0 if stream.processor and stream.pending else self._cover(stream, wanted, len(decodes))
            proposals[stream] = offer.token_ids[:count]
            stream.unverified += count
        return proposals

    def observe(self, plan: StepPlan, token_ids: list[list[int]], seconds: float) -> None:
        if not (self._proposer and plan.batch):
            return
        proposed = plan.batch.proposed.tolist()
        for sequence, count, drawn in zip(plan.sampled, proposed, token_ids, strict=False):
            if count:
                sequence.unverified -= count
                self._proposer.observe(sequence, count, len(drawn) - 1)
                self._counters.speculative_proposed_tokens += count
                self._counters.speculative_accepted_tokens += len(drawn) - 1
        if (rows := len(plan.batch.token_ids)) == len(plan.batch.sample_rows) and seconds > 0:
            self.costs.observe(rows, max(proposed, default=0), seconds)
        else:
            self.costs.skip()

    def _room_after(self, sequence: Sequence) -> int:
        end = sequence.last_step_len
        if self._pool.sparse:  # A window is promised no page beyond the one that its sequence has reached.
            end = min(end, self._pool.pages_for(sequence.known) * self._pool.page_size)
        return max(0, end - _reach(sequence))

    def _cover(self, sequence: Sequence, count: int, running: int) -> int:
        """Cuts a proposal to the pages that it can have. It takes none that others may need soon."""
        if self._pool.free > running:
            self._pool.grow(sequence, _reach(sequence) + count)
        return max(0, min(count, len(sequence.pages) * self._pool.page_size - _reach(sequence)))


def _waiting_pays(chosen: list[tuple[Sequence, Proposal, int]], streams: list[Sequence]) -> bool:
    """Whether the proposals for logits processors are worth the overlap. A grammar has ended it anyway."""
    gain = sum(sum(offer.odds[:count]) for stream, offer, count in chosen if stream.processor)
    return gain > COST_OF_WAITING * len(streams) or any(
        s.processor and s.processor.has_grammar for s in streams
    )


def _reach(sequence: Sequence) -> int:
    """The tokens whose KV the next step needs room for, if all goes well and this one proposes nothing."""
    return sequence.known + sequence.unverified + 1
