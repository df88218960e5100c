"""The real scheduler on a virtual clock, with a step whose cost is known."""

import random

import pytest

from tests.support.fake_model import Clock, FakeWorker, answer
from workers.speculation.budget import StepCosts, spend
from workers.speculation.drafted import DraftProposer
from workers.speculation.proposer import Proposal


def measured(seconds_of, steps=1500):
    """The machine's speed drifts threefold, each step is a tenth off, and some are held up."""
    costs, chance = StepCosts(64, drafts=False), random.Random(0)
    for step in range(steps):
        rows = chance.choice([1, 2, 3, 4, 8, 12, 16, 24, 32, 64])
        noise = (1 + 2 * step / steps) * chance.lognormvariate(0, 0.1) * (10 if chance.random() < 0.01 else 1)
        costs.observe(rows, 0, seconds_of(rows) * noise)
    return costs


@pytest.mark.parametrize("seconds_of", [lambda n: 10 + 0.02 * n, lambda n: 9 + 1.5 * n, lambda n: max(8, n)])
def test_the_cost_of_a_longer_step_is_learnt_through_noise(seconds_of):
    of_rows = measured(seconds_of).of_rows
    for rows in (2, 8, 16, 64):
        assert of_rows[rows] == pytest.approx(seconds_of(rows) / seconds_of(1), rel=0.15)


def test_proposals_go_where_they_are_likeliest_and_stop_where_they_do_not_pay():
    costs = measured(lambda rows: 9 + 1.5 * rows)
    sure, unsure = Proposal([1] * 3, [0.99, 0.98, 0.97]), Proposal([1] * 3, [0.6, 0.35, 0.06])
    assert spend([unsure], 1, 63, costs) == [2]
    assert spend([unsure, sure], 2, 4, costs) == [1, 3]
    assert spend([unsure] * 12 + [sure] * 4, 16, 48, costs) == [0] * 12 + [3] * 4
    assert spend([unsure] * 32, 32, 32, costs) == [0] * 32


class Drafting(FakeWorker):
    """Its drafter is right with the chance `acceptance`, and its steps take `seconds_of(rows, depth)`."""

    def __init__(self, acceptance, seconds_of, **options):
        super().__init__(Clock(), page_count=4000, max_batch_size=64, max_step_tokens=64, **options)
        self._acceptance, self._seconds_of, self._chance = acceptance, seconds_of, random.Random(0)
        self._texts = {}

    def execute(self, stores, sends, batch, draws):
        row = 0
        for draw, count in zip(draws, batch.proposed, strict=False) if batch else ():
            truth = self._texts[draw.sampling.seed][draw.position :][:count]
            guesses = [token if self._chance.random() < self._acceptance else 0 for token in truth]
            batch.token_ids[row + 1 : row + 1 + count], row = guesses, row + 1 + count
        if batch:
            self.clock.now += self._seconds_of(len(batch.token_ids), batch.proposed.max(initial=0)) / 1e4
        return super().execute(stores, sends, batch, draws)

    def seconds_for(self, streams, tokens):
        began = self.clock.now
        for number in range(1, streams + 1):
            self._texts[number] = [number, *answer([number], tokens)]
            self.submit(number, [number], tokens, sampling={"seed": number})
        self.run()
        assert all(self.tokens[number] == text[1:] for number, text in self._texts.items())
        return self.clock.now - began


@pytest.mark.parametrize(
    ("streams", "acceptance", "pass_ms", "least"),
    [(1, 0.85, 0.5, 1.8), (1, 0.0, 0.5, 0.95), (1, 0.5, 9, 0.93), (24, 0.5, 0.5, 0.97), (45, 0.6, 0, 0.97)],
)
def test_a_drafter_gains_where_it_can_and_steps_back_where_it_cannot(streams, acceptance, pass_ms, least):
    def seconds_of(rows, depth):
        return 9 + 1.5 * rows + pass_ms * depth

    tokens = 600 if streams == 1 else 150
    off, on = (
        Drafting(acceptance, seconds_of, proposer=proposer).seconds_for(streams, tokens)
        for proposer in (None, DraftProposer())
    )
    assert off / on >= least
