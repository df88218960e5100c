"""Proposals in the real engine and scheduler, over the fake model."""

import random

import pytest

from protos.worker_pb2 import Destination
from tests.support.fake_model import VOCAB, FakeWorker, answer, logprob
from tests.support.proposers import RIGHTNESS, Oracle
from tests.workers.scheduling.test_scheduler import NEVER, prompt
from tests.workers.scheduling.test_sparse_pools import KINDS, SparseWorker, text
from workers.speculation.proposer import Proposal

each_proposer = pytest.mark.parametrize("kind", RIGHTNESS)
both_ways = pytest.mark.parametrize("overlaps", [False, True])


@each_proposer
@both_ways
@pytest.mark.parametrize("seed", range(8))
def test_tokens_and_logprobs_stay_the_same_through_preemption_and_stops(kind, seed, overlaps):
    worker = FakeWorker(
        page_count=18, overlaps=overlaps, assumed_answer_tokens=1, proposer=Oracle(kind, seed=seed)
    )
    stop_ids = {1: NEVER, 2: NEVER, 3: [answer(prompt(6, 3), 40)[20 + seed]]}
    for number, stops in stop_ids.items():
        processing = {"logits_processing": {"grammar": "any" * (seed % 2)}} if number == 2 else {}
        worker.submit(number, prompt(6, number), 40, stop_ids=stops, top_logprobs=0, **processing)
    worker.run()
    for number, stops in stop_ids.items():
        whole = prompt(6, number) + answer(prompt(6, number), 40, stops)
        assert worker.tokens[number] == whole[6:]
        for position in range(6, len(whole)):
            assert worker.logprobs[number, position] == logprob(whole[:position], whole[position])
    counters = worker.counters
    assert counters.preemptions and counters.speculative_proposed_tokens
    # After a miss, a step that overlaps has proposals for other positions, which may be right by chance.
    assert (counters.speculative_accepted_tokens > overlaps) == (kind != "wrong")
    assert kind != "right" or counters.speculative_accepted_tokens == counters.speculative_proposed_tokens
    worker.assert_clean()


@both_ways
def test_right_proposals_save_steps_and_plain_streams_keep_the_overlap(overlaps):
    worker = FakeWorker(overlaps=overlaps, proposer=Oracle("right"))
    worker.submit(1, prompt(5), 100)
    worker.step()
    in_flight = []
    while worker.step():
        in_flight.append(len(worker.engine._in_flight))
    assert worker.tokens[1] == answer(prompt(5), 100) and worker.counters.steps < 35
    assert set(in_flight[:-1]) == {overlaps}


@each_proposer
@both_ways
@pytest.mark.parametrize("length", range(9, 17))
def test_the_cache_holds_the_whole_answer_and_no_rejected_token(kind, overlaps, length):
    worker, first = FakeWorker(overlaps=overlaps, proposer=Oracle(kind, seed=length)), prompt(5)
    worker.submit(1, first, length)
    worker.run()
    turn = [*first, *worker.tokens[1], 3, 4]
    worker.submit(2, turn, 6)
    worker.run()
    computed = (
        len(first) + length - 1 - overlaps
    )  # A step that overlaps is planned before its input is known.
    assert worker.cached[2] >= computed // 4 * 4 and worker.tokens[2] == answer(turn, 6)


@each_proposer
@both_ways
@pytest.mark.parametrize("windows", ["window", "wide window"])
@pytest.mark.parametrize("seed", range(4))
def test_windows_keep_within_their_promise(kind, overlaps, windows, seed):
    options = {"overlaps": overlaps, "page_count": 200, "proposer": Oracle(kind, seed=seed)}
    worker, chance = SparseWorker(KINDS[windows], sequences=2, **options), random.Random(seed)
    asked = {number: (text(chance.randint(1, 30), seed), chance.randint(20, 60)) for number in range(1, 5)}
    for number, request in asked.items():
        worker.submit(number, *request)
    worker.run()
    assert all(worker.tokens[number] == answer(*request) for number, request in asked.items())
    assert worker.counters.speculative_proposed_tokens
    worker.assert_clean()


def test_only_the_decode_worker_speculates():
    prefill, decode = (FakeWorker(proposer=Oracle("right")) for _ in range(2))
    decode.submit(1, prompt(9), 30, awaits_kv=True)
    prefill.submit(1, prompt(9), 30, destination=Destination(worker_id="decode", address="unused"))
    decode.run()
    prefill.run()
    prefill.carry(decode)
    decode.run()
    assert prefill.tokens[1] + decode.tokens[1] == answer(prompt(9), 30) and len(prefill.tokens[1]) == 1
    assert decode.counters.speculative_accepted_tokens and not prefill.counters.speculative_proposed_tokens


def test_proposals_yield_to_prompts_a_full_batch_and_foreground_streams():
    worker = FakeWorker(max_batch_size=4, max_step_tokens=8, page_count=200, proposer=Oracle("right"))
    worker.submit(1, [1], 90, background=True)
    worker.submit(2, [2], 40)
    worker.step()
    worker.step()
    assert worker.batches[-1].proposed[1] == 0 < worker.batches[-1].proposed[0]
    worker.submit(3, prompt(20), VOCAB)
    worker.submit(4, [4], VOCAB)
    for _ in range(10):
        worker.step()
    assert not any(len(batch.proposed) for batch in worker.batches[2:])


def test_answers_of_known_length_that_were_admitted_to_end_in_turn_are_never_preempted():
    class ForOne(Oracle):
        def propose(self, streams):
            return [self._proposal(s) if s.attempt_id == 2 else Proposal([], []) for s in streams]

    worker = FakeWorker(page_count=100, max_step_tokens=400, proposer=ForOne("right"))
    worker.submit(1, prompt(200), 40)
    worker.submit(2, prompt(80, 1), 240)
    worker.step()
    assert len(worker.admitted) == 2
    worker.run()
    assert not worker.counters.preemptions and worker.counters.speculative_accepted_tokens > 100


@pytest.mark.parametrize(("others", "speculates"), [(0, True), (40, False)])
def test_a_penalised_stream_ends_the_overlap_only_if_that_pays(others, speculates):
    class ForProcessed(Oracle):
        def propose(self, streams):
            return [self._proposal(s) if s.processor else Proposal([], []) for s in streams]

    sizes = {"page_count": 1000, "max_batch_size": 64, "max_step_tokens": 64}
    worker = FakeWorker(overlaps=True, proposer=ForProcessed("right"), **sizes)
    worker.submit(1, [1], 30, logits_processing={"repetition_penalty": 1.1})
    for number in range(others):
        worker.submit(2 + number, [2], 30)
    worker.run()
    assert (
        worker.tokens[1] == answer([1], 30)
        and bool(worker.counters.speculative_proposed_tokens) == speculates
    )
