"""Proposers that do as a test wants, whatever the odds."""

import random

from tests.support.fake_model import answer
from workers.speculation.drafted import DraftProposer
from workers.speculation.proposer import Proposal

RIGHTNESS = {"right": 1.0, "wrong": 0.0, "random": 0.7}


class Oracle:
    """`truth(stream, count)` gives a stream's next tokens. It claims to be sure, so that all are tried."""

    drafts = False

    def __init__(self, kind, truth=lambda stream, count: answer(stream.tokens, count), seed=0, most=6):
        self._right, self._truth, self._chance, self._most = RIGHTNESS[kind], truth, random.Random(seed), most

    def propose(self, streams):
        return [self._proposal(stream) for stream in streams]

    def observe(self, stream, proposed, accepted):
        assert 0 <= accepted <= proposed

    def _proposal(self, stream):
        count = stream.unheard + self._chance.randint(self._right == 1, self._most)
        tokens = self._truth(stream, count)[stream.unheard :]
        guesses = [token if self._chance.random() < self._right else abs(token - 1) for token in tokens]
        return Proposal(guesses, [1.0] * len(guesses))


def knowing(answers, kind):
    """An oracle for a real model, whose `answers` are listed by attempt id."""

    def truth(stream, count):
        return answers[stream.attempt_id][len(stream.tokens) - stream.prompt_len :][:count]

    return Oracle(kind, truth)


class Three(DraftProposer):
    """Has a drafter make three proposals whenever it may make any."""

    def propose(self, streams):
        return [Proposal([0] * 3, [1.0] * 3 * bool(each.odds)) for each in super().propose(streams)]

    def observe(self, stream, proposed, accepted):
        pass
