from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protos.worker_pb2 import Destination
from tests.support.fake_model import FakeWorker, answer
from tests.workers.scheduling.test_scheduler import prompt
from workers.kv_cache.page_pool import PagePool
from workers.scheduling.sequence import Sequence


def serve(worker, tokens, max_tokens=3, **fields):
    """Checks the answer, and returns how many of the prompt's tokens were computed."""
    attempt_id, before = 1000 + len(worker.tokens), worker.counters.prefill_tokens
    worker.submit(attempt_id, tokens, max_tokens, **fields)
    worker.run()
    assert worker.tokens[attempt_id] == answer(tokens, max_tokens)
    computed = worker.counters.prefill_tokens - before
    assert worker.cached.get(attempt_id, 0) == len(tokens) - computed
    worker.assert_clean()
    return computed


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.lists(st.integers(0, 1), max_size=9)), max_size=30),
    st.integers(1, 10),
)
def test_a_page_taken_from_the_cache_was_written_for_the_same_prefix(operations, cache_pages):
    pool, holders, written = PagePool(10, 2, cache_pages), {}, {}
    for slot, tokens in operations:
        if slot in holders:
            pool.release(holders.pop(slot))
        sequence, free = Sequence(slot, tokens, 1), pool.free
        if tokens and (cost := pool.cost(sequence, len(tokens))) <= free:
            reused = pool.reuse(sequence)
            assert pool.grow(sequence, len(tokens)) and free - pool.free == cost and reused < len(tokens)
            for index, page in enumerate(sequence.pages):
                if index * 2 < reused:
                    assert written[page] == tokens[: index * 2 + 2]
                else:
                    assert not any(page in other.pages for other in holders.values())
                    written[page] = tokens[: index * 2 + 2]
            sequence.computed, holders[slot] = len(tokens), sequence
            pool.publish(sequence)
        assert pool.held == len(Counter(page for holder in holders.values() for page in holder.pages))
        assert pool.cached <= cache_pages


def test_the_same_second_page_behind_another_first_page_is_no_hit():
    worker, second = FakeWorker(), [5, 6, 7, 8, 9]
    assert [serve(worker, first + second) for first in ([1] * 4, [2] * 4, [1] * 4)] == [9, 9, 1]


def test_a_wholly_cached_prompt_recomputes_its_last_page_into_a_page_of_its_own():
    worker = FakeWorker()
    worker.submit(1, prompt(16), 30)
    worker.step()
    shared = set(worker.batches[0].page_table[0, :4])
    worker.submit(2, prompt(16), 30)
    worker.run()
    assert worker.tokens[1] == worker.tokens[2] == answer(prompt(16), 30)
    assert (worker.cached, worker.counters.prefill_tokens) == ({2: 12}, 20)
    assert not shared & {slot // 4 for batch in worker.batches[1:] for slot in batch.slots}


def test_a_cancel_leaves_only_the_written_pages_cached():
    worker = FakeWorker(max_step_tokens=10)
    worker.submit(1, prompt(40), 3, awaits_kv=True)
    worker.submit(2, prompt(40), 3)
    worker.step()
    assert worker.admitted == [1, 2]
    worker.command(cancels=[1, 2])
    assert serve(worker, prompt(40)) == 32


def test_an_answer_is_cached_for_the_next_turn():
    worker = FakeWorker()
    serve(worker, prompt(10), 11)
    assert serve(worker, prompt(10) + answer(prompt(10), 11) + [1, 2]) == 3


def test_the_least_recently_used_prompt_goes_first_and_from_its_end():
    worker = FakeWorker(page_count=8)
    for topic in (1, 2, 1):
        serve(worker, prompt(13, topic), 1)
    serve(worker, prompt(13, 3), 1)
    assert [serve(worker, prompt(13, topic), 1) for topic in (1, 2)] == [1, 9]


def test_no_more_pages_are_kept_than_allowed():
    for cache_pages, computed in [(0, 41), (3, 29)]:
        worker = FakeWorker(cache_pages=cache_pages)
        assert [serve(worker, prompt(41)) for _ in range(2)] == [41, computed]
        assert worker.engine.load().kv_pages_cached == cache_pages


def test_prompts_that_arrive_together_do_not_each_compute_their_long_prefix():
    worker = FakeWorker(page_count=200)
    for attempt_id in range(1, 5):
        worker.submit(attempt_id, [*prompt(128), attempt_id], 2)
    worker.run()
    assert worker.tokens == {attempt_id: answer([*prompt(128), attempt_id], 2) for attempt_id in range(1, 5)}
    assert worker.counters.prefill_tokens <= 128 + 32


def test_scoring_a_prompt_skips_none_of_it():
    worker = FakeWorker()
    serve(worker, prompt(40))
    assert serve(worker, prompt(40), prompt_top_logprobs=0, answer_start=40) == 40
    assert sum(len(batch.logprob_rows) for batch in worker.batches) == 39


@pytest.mark.parametrize("prefill_has_it", [False, True])
def test_only_the_pages_that_the_decode_worker_lacks_are_sent(prefill_has_it):
    prefill, decode = FakeWorker(), FakeWorker()
    for worker in [decode, prefill][: 1 + prefill_has_it]:
        serve(worker, prompt(24), 1)
    decode.submit(1, prompt(30), 5, awaits_kv=True)
    decode.run()
    destination = Destination(worker_id="decode", address="unused", held_tokens=decode.cached[1])
    prefill.submit(1, prompt(30), 5, destination=destination)
    prefill.run()
    prefill.carry(decode)
    decode.run()
    assert prefill.tokens[1] + decode.tokens[1] == answer(prompt(30), 5)
    assert decode.counters.kv_transfer_bytes == 6
    assert serve(decode, prompt(30)) == 2
