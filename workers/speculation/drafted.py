"""The host's side of a draft model or an EAGLE-3 head. The runner's `Drafter` fills in the tokens."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from workers.speculation.proposer import LEAST_ODDS, Acceptance, Proposal, Stream

MOST_PROPOSALS = 7
HOPED_ACCEPTANCE = 0.8
REMEMBERED_BY_WORKER, REMEMBERED_BY_STREAM = 512, 32
# Only proposals measure acceptance. So each step counts as this much of a guess at the hoped rate, and a
# stream that has stopped proposing tries again in time.
HOPE_IN_A_STEP = 0.03


class DraftProposer:
    def __init__(self, *, drafts: bool = True) -> None:
        self.drafts = drafts
        self._overall = Acceptance(HOPED_ACCEPTANCE, REMEMBERED_BY_WORKER)
        self._of: WeakKeyDictionary[Stream, Acceptance] = WeakKeyDictionary()

    def propose(self, streams: Sequence[Stream]) -> list[Proposal]:
        self._overall.count(HOPED_ACCEPTANCE * HOPE_IN_A_STEP, HOPE_IN_A_STEP)
        proposals = []
        for stream in streams:
            if not (own := self._of.get(stream)):
                own = self._of[stream] = Acceptance(self._overall.rate, REMEMBERED_BY_STREAM)
            own.count(HOPED_ACCEPTANCE * HOPE_IN_A_STEP, HOPE_IN_A_STEP)
            # A head goes on from its stream's last step here, and after a hand-off there was none.
            most = MOST_PROPOSALS if stream.drawn_to else 0
            odds = [chance for ahead in range(1, most + 1) if (chance := own.rate**ahead) >= LEAST_ODDS]
            proposals.append(Proposal([0] * len(odds), odds))
        return proposals

    def observe(self, stream: Stream, proposed: int, accepted: int) -> None:
        """The proposals after the first wrong one say nothing."""
        for acceptance in (self._overall, self._of[stream]):
            acceptance.count(accepted, min(accepted + 1, proposed))
