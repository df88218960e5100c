"""What static batching wastes, from the scheduler's own counters. Steps include the first token."""

import numpy as np
import pytest

from tests.support.fake_model import FakeWorker, answer


def run_batch(batching, prompts, outputs, **options):
    worker = FakeWorker(
        batching=batching,
        max_batch_size=len(prompts),
        page_count=2400,
        page_size=16,
        max_step_tokens=512,
        **options,
    )
    for attempt_id, (length, count) in enumerate(zip(prompts, outputs, strict=True), 1):
        worker.submit(attempt_id, [attempt_id] * length, count)
    worker.run()
    for attempt_id, (length, count) in enumerate(zip(prompts, outputs, strict=True), 1):
        assert worker.tokens[attempt_id] == answer([attempt_id] * length, count)
    worker.assert_clean()
    assert sum(len(batch.sample_rows) for batch in worker.batches) == worker.counters.held_slot_steps
    return worker


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("batching", ["static", "dynamic"])
@pytest.mark.parametrize(("outputs", "useful"), [([40, 80, 120, 400], 1 - 0.6), ([10, 25, 500, 40], 0.2875)])
def test_a_padded_batch_holds_every_slot_until_all_finish(batching, outputs, useful, overlaps):
    counters = run_batch(batching, [8] * 4, outputs, overlaps=overlaps).counters
    assert counters.useful_slot_steps / counters.held_slot_steps == useful


PROMPTS = [256, 512, 768, 1024, 1024, 1536, 2048, 4096]
OUTPUTS = [32, 32, 64, 96, 128, 128, 192, 512]


def test_a_static_batch_really_computes_its_padding():
    worker = run_batch("static", PROMPTS, OUTPUTS)
    counters = worker.counters
    assert (counters.prefill_tokens, counters.prompt_slots) == (11_264, 32_768)
    assert (counters.useful_slot_steps, counters.held_slot_steps) == (1_184, 4_096)
    assert sum(len(batch.token_ids) for batch in worker.batches) == 32_768 + 4_096 - 8


def test_a_static_batch_gives_its_first_tokens_together():
    worker = run_batch("static", [40, 100, 200, 600], [2] * 4)
    assert [len(batch.sample_rows) for batch in worker.batches] == [0, 0, 0, 0, 0, 4, 4]


def test_continuous_batching_wastes_nothing():
    counters = run_batch("continuous", PROMPTS, OUTPUTS).counters
    assert counters.prefill_tokens == counters.prompt_slots == 11_264
    assert counters.useful_slot_steps == counters.held_slot_steps == 1_184


@pytest.mark.parametrize(("batching", "steps_waited"), [("static", 10), ("continuous", 0)])
def test_a_late_request_waits_for_a_static_batch_to_end(batching, steps_waited):
    worker = FakeWorker(batching=batching, max_batch_size=4)
    for attempt_id, count in enumerate([12, 3, 4, 2], 1):
        worker.submit(attempt_id, [attempt_id] * 4, count)
    worker.step()
    worker.step()
    worker.submit(5, [5] * 4, 3)
    while worker.step():
        worker.clock.now += 0.5
    assert worker.tokens[5] == answer([5] * 4, 3)
    assert worker.counters.queued_steps == steps_waited


def test_a_static_batch_reserves_for_the_longest_prompt_and_answer():
    worker = FakeWorker(batching="static", max_batch_size=2)
    worker.submit(1, [1] * 4, 40)
    worker.submit(2, [2] * 20, 4)
    worker.step()
    assert worker.scheduler.pool.held * 4 == 2 * (20 + 40)


@pytest.mark.parametrize(("batching", "closes_after"), [("static", 1.75), ("dynamic", 1.0)])
def test_a_short_batch_is_closed_by_silence_or_by_its_window(batching, closes_after):
    worker = FakeWorker(batching=batching, batch_wait=1.0, max_batch_size=4)
    began = worker.clock.now
    worker.submit(1, [1], 1)
    worker.step()
    worker.clock.now += 0.75
    worker.submit(2, [2], 1)
    assert not worker.step()
    assert worker.scheduler.wake_at() == began + closes_after
    worker.clock.now = began + closes_after
    worker.step()
    assert worker.admitted == [1, 2]


def test_bucketed_batches_hold_prompts_of_like_length():
    worker = FakeWorker(batching="bucketed", max_batch_size=2, max_step_tokens=64)
    for attempt_id, length in enumerate([30, 4, 30, 4], 1):
        worker.submit(attempt_id, [attempt_id] * length, 1)
    worker.run()
    assert [list(np.diff(batch.query_starts)) for batch in worker.batches] == [[30, 30], [4, 4]]
