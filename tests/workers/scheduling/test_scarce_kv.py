"""Admission when pages are scarce, and what a worker tells its routers about its room."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protos.worker_pb2 import Submit
from tests.support.fake_model import FakeWorker, answer
from tests.workers.scheduling.test_scheduler import ELSEWHERE, NEVER, prompt, step_lengths
from workers.scheduling.answer_lengths import AnswerLengths
from workers.scheduling.forecast import PageDemand, PageForecast
from workers.scheduling.sequence import Sequence

DEMANDS = st.builds(
    lambda first, growth, spare: PageDemand(first, first + growth, growth + spare), *[st.integers(0, 9)] * 3
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(DEMANDS, max_size=6), st.lists(DEMANDS, max_size=4), st.integers(0, 70))
def test_the_forecast_equals_a_count_made_tick_by_tick(holders, newcomers, pages):
    def free(demands, tick):
        return pages - sum(min(d.first + tick, d.final) for d in demands if tick <= d.last_tick)

    forecast = PageForecast(pages, holders)
    for demand in newcomers:
        fits = all(free([*holders, demand], tick) >= 0 for tick in range(demand.last_tick + 1))
        assert forecast.fits(demand) == fits
        if fits:
            forecast.take(demand)
            holders.append(demand)
        assert forecast.least_free == min(free(holders, tick) for tick in range(30))


def test_answer_lengths_are_learnt_from_answers_that_could_stop():
    def ended(generated, max_tokens=10_000, stop_ids=NEVER):
        sequence = Sequence(1, [1], max_tokens, frozenset(stop_ids))
        sequence.tokens += [1] * generated
        return sequence

    lengths = AnswerLengths(assumed=256)
    assert [lengths.remaining(s) for s in (ended(0), ended(0, 9), ended(5, 900, ()))] == [256, 9, 895]
    for generated in range(1, 101):
        for sequence in (ended(generated), ended(2, max_tokens=2), ended(5000, stop_ids=())):
            lengths.record(sequence)
    assert 70 <= lengths.remaining(ended(0)) <= 80 and lengths.remaining(ended(90)) == 8
    assert lengths.remaining(ended(2000)) == 1000


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=2, max_size=14), st.booleans())
def test_answers_of_known_length_are_never_preempted(requests, overlaps):
    worker = FakeWorker(page_count=30, overlaps=overlaps, max_step_tokens=256)
    for attempt_id, (length, max_tokens) in enumerate(requests, 1):
        worker.submit(attempt_id, prompt(length, attempt_id), max_tokens)
        worker.step()
    worker.run()
    assert [len(worker.tokens[n]) for n in sorted(worker.tokens)] == [count for _, count in requests]
    assert worker.counters.preemptions == 0


@pytest.mark.parametrize("stop_ids", [[], NEVER], ids=["foreseen", "unforeseen"])
def test_a_prompt_that_nearly_fills_the_free_pages_stops_no_stream(stop_ids):
    worker = FakeWorker(page_count=100, assumed_answer_tokens=1)
    for attempt_id in range(1, 5):
        worker.submit(attempt_id, prompt(4, attempt_id), 80, stop_ids=stop_ids)
    worker.step()
    worker.submit(9, prompt(340), 4, awaits_kv=True)  # Its KV never comes.
    for step in range(2, 81):
        worker.step()
        assert [len(worker.tokens[attempt_id]) for attempt_id in range(1, 5)] == [step] * 4
    worker.step()
    assert (worker.admitted.count(9), worker.returned) == (1, [9] if stop_ids else [])
    assert worker.counters.preemptions == 0


def test_a_background_reservation_gives_way_to_a_foreground_request():
    worker = FakeWorker(page_count=24)
    worker.submit(1, prompt(90), 4, awaits_kv=True, background=True)
    worker.run()
    worker.submit(2, prompt(30, 1), 4)
    worker.run()
    assert (worker.returned, worker.tokens) == ([1], {2: answer(prompt(30, 1), 4)})
    worker.assert_clean()


def test_background_requests_that_share_a_prefix_give_up_all_of_their_pages():
    worker = FakeWorker(page_count=64, max_step_tokens=256)
    worker.command(serial=1)
    for attempt_id in (1, 2):
        worker.submit(attempt_id, prompt(120), 50, background=True)
        worker.step()
    assert worker.capacity.classes[0].free_kv_tokens == 256
    worker.submit(3, prompt(160, 1), 2)
    for _ in range(3):
        worker.step()
    assert worker.tokens[3] == answer(prompt(160, 1), 2)


def test_waiting_requests_need_no_room_for_a_prefix_that_a_running_one_holds():
    worker = FakeWorker(page_count=64, max_step_tokens=256, max_batch_size=1)
    worker.command(serial=1)
    for attempt_id in range(1, 6):
        worker.submit(attempt_id, prompt(121), 19)
        worker.step()
    assert worker.capacity.classes[0].free_kv_tokens == 256 - 140 - 4 * 20


def test_a_request_can_be_recalled_while_its_grammar_compiles():
    worker, submit = (
        FakeWorker(),
        Submit(attempt_id=1, token_ids=[1], max_tokens=9, logits_processing={"grammar": "any"}),
    )
    worker.command(submits=[submit], recalls=[1])
    worker.run()
    assert (worker.returned, worker.tokens) == ([1], {})
    worker.assert_clean()


def test_small_requests_pass_one_that_does_not_fit_but_do_not_delay_it():
    def steps_until_the_large_one_starts(with_small_ones):
        worker = FakeWorker(page_count=150, cache_pages=0, max_step_tokens=512)
        worker.submit(1, prompt(200), 300)
        worker.step()
        worker.submit(2, prompt(400, 1), 100, awaits_kv=True)
        for step in range(1000):
            if with_small_ones and step % 5 == 0:
                worker.submit(10 + step, prompt(10, 2), 30, awaits_kv=True, local_prefill_up_to=10)
            worker.step()
            if 2 in worker.admitted:
                break
        return step, len(worker.tokens) - 1

    (alone, _), (passed, small_ones) = map(steps_until_the_large_one_starts, (False, True))
    assert passed == alone < 999 and small_ones > 20


@pytest.mark.parametrize("length", [10, 17, 25, 100])
def test_any_much_shorter_prompt_overtakes_a_long_one_even_behind_another(length):
    worker = FakeWorker(page_count=2000, cache_pages=0)
    for attempt_id in (1, 2):
        worker.submit(attempt_id, prompt(3000), 1)
    worker.step()
    worker.clock.now += 10
    worker.submit(3, prompt(length, 1), 1)
    for _ in range(-(-length // 16)):
        worker.step()
    assert list(worker.tokens) == [3]


def test_waiting_prompts_of_different_buckets_share_one_step():
    worker = FakeWorker(page_count=400, max_step_tokens=2048, cache_pages=0)
    for attempt_id, length in enumerate([400, 10, 200, 20, 100, 40], 1):
        worker.submit(attempt_id, prompt(length), 1)
    worker.run()
    assert step_lengths(worker) == [[10, 20, 40, 100, 200, 400]]


def test_a_chunk_is_sent_before_the_next_step_is_launched():
    worker = FakeWorker(overlaps=True)
    worker.submit(1, prompt(20), 5, destination=ELSEWHERE)
    worker.step()
    worker.submit(2, prompt(100, 1), 5, destination=ELSEWHERE)
    worker.step()
    assert [(send.attempt_id, send.HasField("next_token")) for send, _ in worker.outbox] == [(1, True)]


def test_a_short_prompts_kv_passes_a_long_ones_on_the_way_to_the_same_worker():
    prefill, decode = FakeWorker(page_count=900), FakeWorker(page_count=900)
    for attempt_id, length in [(1, 3000), (2, 25)]:
        decode.submit(attempt_id, prompt(length, attempt_id), 5, awaits_kv=True)
        prefill.submit(attempt_id, prompt(length, attempt_id), 5, destination=ELSEWHERE)
        for _ in range(8):
            decode.step()
            for _ in range(2):  # The wire is slower than the steps, so KV piles up.
                prefill.step()
            while prefill.outbox:
                prefill.carry(decode)
    assert decode.kv_received == [2]


def test_a_reservation_waits_for_a_batch_slot():
    worker = FakeWorker(max_batch_size=1)
    worker.submit(1, prompt(3), 30)
    worker.step()
    worker.submit(2, prompt(3), 30, awaits_kv=True)
    while 2 not in worker.admitted:
        worker.step()
    assert 20 < len(worker.tokens[1]) < 30


def test_only_a_sequence_that_has_not_started_can_be_recalled():
    worker = FakeWorker(max_batch_size=1)
    for attempt_id in (1, 2):
        worker.submit(attempt_id, prompt(3), 9)
    worker.step()
    worker.command(recalls=[1, 2, 2, 7])
    worker.run()
    assert (worker.returned, list(worker.tokens)) == ([2], [1])
    worker.assert_clean()


def test_capacity_counts_growth_and_queues_and_leaves_background_work_out_of_the_foreground():
    worker = FakeWorker(page_count=100, max_batch_size=2)
    worker.submit(1, prompt(20), 60)
    worker.submit(2, prompt(360, 1), 40, background=True)
    worker.command(serial=7)
    worker.step()
    foreground, background = worker.capacity.classes
    assert worker.capacity.serial == 7
    assert (foreground.prompt_tokens, foreground.free_kv_tokens, foreground.free_batch_slots) == (20, 320, 1)
    assert (background.prompt_tokens, background.free_kv_tokens, background.waiting) == (380, -80, 1)
    assert worker.engine.load().kv_pages_lacking == 20
