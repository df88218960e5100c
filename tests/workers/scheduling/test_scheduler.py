import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.timeouts import LEASE_S
from protos.rank_pb2 import ChunkReceived
from protos.worker_pb2 import Destination, KvChunk
from tests.support.fake_model import VOCAB, Clock, FakeWorker, answer
from tests.support.proposers import RIGHTNESS, Oracle
from workers.engine.loop import SessionMessage
from workers.kv_cache.page_pool import PagePool
from workers.scheduling.admission import AGEING_S
from workers.scheduling.sequence import Sequence

ELSEWHERE = Destination(worker_id="decode", address="unused")

# No token is this stop id, but a worker cannot know that, so it has to predict the answer's length.
NEVER = [VOCAB]


def prompt(length, salt=0):
    return [(7 * index + salt) % VOCAB for index in range(length)]


def step_lengths(worker):
    return [list(np.diff(batch.query_starts)) for batch in worker.batches]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-20, 60)), max_size=40))
def test_every_page_is_free_or_has_one_owner(operations):
    pool, sequences = PagePool(20, 4), [Sequence(attempt_id, [1], 1) for attempt_id in range(4)]
    for owner, tokens in operations:
        sequence, before = sequences[owner], list(sequences[owner].pages)
        if tokens < 0:
            pool.release(sequence)
        elif pool.grow(sequence, tokens):
            assert list(sequence.pages[: len(before)]) == before
            assert len(set(pool.slots(sequence, 0, tokens))) == tokens
        else:
            assert list(sequence.pages) == before
        owned = [page for sequence in sequences for page in sequence.pages]
        assert len(set(owned)) == len(owned) == pool.held


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    requests=st.lists(
        st.tuples(st.integers(1, 30), st.integers(1, 18), st.integers(0, 4), st.none() | st.integers(0, 12)),
        min_size=1,
        max_size=12,
    ),
    page_count=st.integers(12, 30),
    max_batch_size=st.integers(1, 6),
    max_step_tokens=st.integers(6, 40),
    batching=st.sampled_from(["continuous", "continuous", "static", "dynamic", "bucketed"]),
    overlaps=st.booleans(),
    cache_pages=st.sampled_from([0, 3, 30]),
    assumed_answer_tokens=st.sampled_from([1, 256]),
    proposals=st.sampled_from([None, *RIGHTNESS]),
)
def test_any_mix_of_requests_and_cancels_gets_the_right_tokens(requests, proposals, **options):
    if options["batching"] != "continuous":
        options["cache_pages"], proposals = 0, None
    options["proposer"] = proposals and Oracle(proposals)
    worker, stop_ids = FakeWorker(max_model_len=48, batch_wait=0.5, **options), range(5)
    arrivals = list(itertools.accumulate(gap for _, _, gap, _ in requests))
    for step in range(arrivals[-1] + 13):
        for attempt_id, (length, max_tokens, _, cancel_after) in enumerate(requests, 1):
            if step == arrivals[attempt_id - 1]:
                worker.submit(
                    attempt_id,
                    prompt(length, attempt_id % 2),
                    max_tokens,
                    stop_ids=stop_ids,
                    background=attempt_id % 3 == 0,
                )
            if cancel_after is not None and step == arrivals[attempt_id - 1] + cancel_after:
                worker.command(cancels=[attempt_id, attempt_id])
        worker.step()
        worker.clock.now += 0.25
    worker.run()

    for attempt_id, (length, max_tokens, _, cancel_after) in enumerate(requests, 1):
        expected, got = (
            answer(prompt(length, attempt_id % 2), max_tokens, stop_ids),
            worker.tokens.get(attempt_id, []),
        )
        assert got == (expected if cancel_after is None else expected[: len(got)])
    assert not worker.failures
    worker.assert_clean()


def test_a_request_larger_than_the_pool_is_refused_at_once():
    worker = FakeWorker(page_count=4)
    worker.submit(1, prompt(10), 7)
    worker.submit(2, prompt(10), 6)
    worker.submit(3, [VOCAB], 1)
    worker.step()
    assert worker.failures == {
        1: "the request needs 17 tokens; the limit is 16",
        3: "a token is outside the vocabulary",
    }
    worker.run()
    assert worker.tokens == {2: answer(prompt(10), 6)}


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(("stop_ids", "preemptions"), [([], 0), (NEVER, 1)], ids=["foreseen", "unforeseen"])
def test_generations_that_fit_alone_but_not_together_both_finish(overlaps, stop_ids, preemptions):
    worker = FakeWorker(page_count=12, overlaps=overlaps, assumed_answer_tokens=1)
    for attempt_id in (1, 2):
        worker.submit(attempt_id, prompt(6, attempt_id), 40, stop_ids=stop_ids)
    worker.run()
    assert worker.tokens == {attempt_id: answer(prompt(6, attempt_id), 40) for attempt_id in (1, 2)}
    assert worker.counters.preemptions == preemptions
    worker.assert_clean()


def test_requests_join_and_leave_at_every_step():
    worker = FakeWorker()
    worker.submit(1, prompt(3), 5)
    worker.step()
    worker.submit(2, prompt(9), 2)
    worker.run()
    assert step_lengths(worker) == [[3], [1, 9], [1, 1], [1], [1]]


def test_a_step_is_filled_from_the_shortest_buckets_and_nothing_is_padded():
    worker = FakeWorker(max_step_tokens=64, cache_pages=0)
    for attempt_id, length in enumerate([20, 5, 30, 7, 8], 1):
        worker.submit(attempt_id, prompt(length), 1)
    worker.run()
    assert step_lengths(worker) == [[5, 7, 8, 20, 24], [6]]
    assert worker.counters.prompt_slots == worker.counters.prefill_tokens == 70


def test_a_short_prompt_overtakes_a_long_one_that_is_under_way():
    worker = FakeWorker()
    worker.submit(1, prompt(100), 1)
    worker.step()
    worker.submit(2, prompt(10, 1), 1)
    worker.run()
    assert step_lengths(worker) == [[32], [22, 10], [32], [14]]


@pytest.mark.parametrize(
    "short", [lambda attempt_id: prompt(8, attempt_id % 90 + 1), lambda _: prompt(20, 1)]
)
def test_a_long_prompt_among_endless_short_or_cached_ones_starts_once_it_has_aged(short):
    worker, step_s = FakeWorker(), 0.125
    worker.submit(10**6, short(0), 1)
    worker.run()
    worker.submit(1, prompt(100), 1)
    began, attempt_ids = worker.clock.now, itertools.count(2)
    started = None
    while 1 not in worker.tokens:
        for _ in range(8):
            worker.submit(attempt_id := next(attempt_ids), short(attempt_id), 1)
        worker.step()
        started = started or (worker.clock.now if 1 in worker.admitted else None)
        worker.clock.now += step_s
        assert worker.clock.now - began < 10
    assert started - began == AGEING_S
    assert worker.clock.now - started <= step_s * 7  # It has half of each step of 32 tokens.


@pytest.mark.parametrize("overlaps", [False, True])
def test_kv_is_sent_chunk_by_chunk_and_never_recomputed(overlaps):
    prefill, decode = FakeWorker(overlaps=overlaps), FakeWorker(overlaps=overlaps)
    decode.submit(1, prompt(80), 9, awaits_kv=True)
    decode.run()
    assert (decode.admitted, decode.scheduler.pool.held) == ([1], 21)

    prefill.submit(1, prompt(80), 9, destination=ELSEWHERE)
    prefill.step()
    prefill.step()
    assert [len(kv) for _, kv in prefill.outbox] == [32]
    prefill.run()
    assert prefill.tokens[1] == answer(prompt(80), 1), "the first token does not wait for the transfer"
    while prefill.outbox:
        prefill.carry(decode)
        prefill.run()
    decode.run()
    assert decode.kv_received == [1]
    assert prefill.tokens[1] + decode.tokens[1] == answer(prompt(80), 9)
    assert (prefill.counters.prefill_tokens, decode.counters.prefill_tokens) == (80, 0)
    assert decode.counters.kv_transfer_bytes == 80
    prefill.assert_clean()
    decode.assert_clean()


def test_a_prompt_that_ends_on_its_first_token_sends_nothing():
    prefill = FakeWorker()
    prefill.submit(1, prompt(8), 9, destination=ELSEWHERE, stop_ids=answer(prompt(8), 1))
    prefill.run()
    assert (prefill.tokens[1], prefill.outbox) == (answer(prompt(8), 1), [])
    prefill.assert_clean()


def test_late_kv_of_a_cancelled_request_does_not_reach_its_old_pages():
    prefill, decode = FakeWorker(), FakeWorker(page_count=5)
    for attempt_id in (1, 2):
        decode.submit(attempt_id, prompt(12, attempt_id), 8, awaits_kv=True)
        prefill.submit(attempt_id, prompt(12, attempt_id), 8, destination=ELSEWHERE)
    decode.run()
    prefill.run()
    decode.command(cancels=[1])
    decode.run()
    prefill.carry(decode, index=1)
    decode.step()
    prefill.carry(decode)
    decode.run()
    assert decode.tokens == {2: answer(prompt(12, 2), 8)[1:]}
    decode.assert_clean()


def test_leases_expire_on_a_timer_unless_they_are_renewed():
    clock = Clock()
    prefill, decode = FakeWorker(clock, staging_tokens=32), FakeWorker(clock)
    prefill.submit(1, prompt(100), 5, destination=ELSEWHERE)
    for attempt_id in (1, 2):
        decode.submit(attempt_id, prompt(100), 5, awaits_kv=True)
    prefill.run()
    decode.run()
    clock.now += LEASE_S - 1
    decode.command(renewals=[2])
    decode.run()
    clock.now += 1
    prefill.run()
    decode.run()
    assert prefill.failures == decode.failures == {1: "its lease expired"}
    assert (prefill.scheduler.pool.held, decode.scheduler.pool.held) == (0, 26)


def test_a_router_that_leaves_frees_its_work():
    worker = FakeWorker(max_batch_size=1)
    worker.submit(1, prompt(9), 100)
    worker.submit(2, prompt(9), 100)
    worker.submit(3, prompt(9), 100, awaits_kv=True)
    worker.step()
    worker.engine.inbox.put(SessionMessage(worker.session, None))
    assert not worker.step()
    worker.assert_clean()


@pytest.mark.parametrize("order", list(itertools.permutations(["cancel", "complete", "expire"])))
def test_cancel_completion_and_expiry_in_any_order_and_twice_end_a_request_once(order):
    prefill, decode = FakeWorker(), FakeWorker()
    decode.submit(1, prompt(9), 2, awaits_kv=True)
    prefill.submit(1, prompt(9), 2, destination=ELSEWHERE)
    decode.run()
    prefill.run()
    for event in order:
        if event == "cancel":
            decode.command(cancels=[1, 1])
        elif event == "complete":
            prefill.carry(decode, copies=2)
        for _ in range(2):
            decode.clock.now += LEASE_S * (event == "expire")
            decode.run()
    assert decode.kv_received == ([1] if order[0] == "complete" else [])
    assert decode.tokens == ({1: answer(prompt(9), 2)[1:]} if order[0] == "complete" else {})
    assert list(decode.failures) == ([1] if order[0] == "expire" else [])
    decode.assert_clean()


def test_64_prompts_pass_through_room_for_4_within_the_staging_cap():
    prefill, decode = FakeWorker(staging_tokens=32), FakeWorker(page_count=4 * 6)
    for attempt_id in range(1, 65):
        decode.submit(attempt_id, prompt(20, attempt_id), 3, awaits_kv=True)
    while sum(map(len, decode.tokens.values())) < 64 * 2:
        decode.step()
        assert decode.engine.load().running <= 4
        while decode.admitted:
            attempt_id = decode.admitted.pop(0)
            prefill.submit(attempt_id, prompt(20, attempt_id), 3, destination=ELSEWHERE)
        prefill.run()  # The fake model checks the cap.
        if prefill.outbox:
            prefill.carry(decode)
    assert {attempt_id: prefill.tokens[attempt_id] + rest for attempt_id, rest in decode.tokens.items()} == {
        attempt_id: answer(prompt(20, attempt_id), 3) for attempt_id in range(1, 65)
    }


def test_a_stalled_channel_does_not_hold_up_the_others():
    prefill = FakeWorker(page_count=200)
    prefill.submit(1, prompt(200), 5, destination=Destination(worker_id="stalled", address="unused"))
    prefill.run()
    prefill.submit(2, prompt(20, 1), 5, destination=ELSEWHERE)
    prefill.run()
    assert [(send.attempt_id, len(kv)) for send, kv in prefill.outbox] == [(1, 32), (2, 20)]


def test_a_decode_worker_reads_prompts_in_small_chunks_only_while_streams_wait():
    worker = FakeWorker(local_prefill_tokens=4)
    worker.submit(2, prompt(50, 1), 1, awaits_kv=True, local_prefill_up_to=4)
    worker.step()
    worker.submit(1, prompt(72), 4, awaits_kv=True, local_prefill_up_to=72)
    worker.step()
    worker.scheduler.receive(
        ChunkReceived(chunk=KvChunk(attempt_id=2, token_count=8))
    )  # It will soon stream.
    worker.step()
    worker.command(cancels=[2])
    worker.step()
    worker.step()
    worker.submit(3, prompt(50, 1), 1, awaits_kv=True)
    worker.step()
    worker.command(local_prefills=[3])
    worker.run()
    assert step_lengths(worker) == [[32], [4], [32], [4], [1], [1, 4], [1, 4], [32], [10]]
    assert worker.tokens == {1: answer(prompt(72), 4), 3: answer(prompt(50, 1), 1)}


@pytest.mark.parametrize("scarce", [{"max_batch_size": 2}, {"page_count": 26}])
def test_background_work_gives_up_its_batch_slot_and_its_pages(scarce):
    worker = FakeWorker(**scarce)
    for attempt_id in range(1, 6):
        worker.submit(attempt_id, prompt(30, attempt_id), 60, background=True)
    for _ in range(5):
        worker.step()
    worker.submit(9, prompt(28, 9), 5)
    for _ in range(6):
        worker.step()
    assert worker.tokens[9] == answer(prompt(28, 9), 5)
    worker.run()
    assert all(worker.tokens[attempt_id] == answer(prompt(30, attempt_id), 60) for attempt_id in range(1, 6))
    worker.assert_clean()


@pytest.mark.parametrize(("length", "reserved"), [(11, 6), (27, 3)])
def test_background_reservations_that_get_no_kv_leave_a_stream_its_pages(length, reserved):
    worker = FakeWorker(page_count=24)
    worker.submit(1, prompt(3), 40, awaits_kv=True, local_prefill_up_to=3)
    for attempt_id in range(2, 12):
        worker.submit(attempt_id, prompt(length, attempt_id), 5, awaits_kv=True, background=True)
    worker.run()
    assert worker.tokens[1] == answer(prompt(3), 40)
    assert worker.engine.load().reserved == reserved and not worker.returned


def test_load_tells_reservations_from_the_workers_own_work():
    worker = FakeWorker(max_batch_size=4, max_step_tokens=10)
    worker.submit(1, prompt(3), 20)
    worker.step()
    for attempt_id in range(2, 7):
        worker.submit(
            attempt_id, prompt(19, attempt_id), 9, awaits_kv=True, local_prefill_up_to=19 * (attempt_id == 2)
        )
    worker.step()
    load = worker.engine.load()
    assert (load.running, load.generating, load.queued_prompt_tokens) == (4, 1, 10)
    assert (load.reserved, load.kv_pages_reserved, load.reserving, load.reserving_tokens) == (2, 10, 2, 38)
