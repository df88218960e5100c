"""A soak must pass a healthy server and name each planted fault."""

import gc
from dataclasses import replace

import pytest

from loadgen.clients import connect
from loadgen.load.watch import Thinned
from loadgen.records import Record
from loadgen.soak.config import SoakConfig
from loadgen.soak.pools import HostPools
from loadgen.soak.runner import Soak
from loadgen.soak.trends import drifts, leaks, thirds
from loadgen.soak.verdict import judge, write_report
from tests.support.mock_server import Mock, copy_answer

pytestmark = pytest.mark.slow

# Latency on a shared machine is noisy, so drift is allowed except in the test that plants it.
CONFIG = SoakConfig(
    duration=600, concurrency=4, prompt_tokens="uniform:5,60", output_tokens="uniform:2,12", max_drift=1000
)


class Enough(Exception):
    pass


async def soak(url, words, each_round=lambda number: None, rounds=9, timeout_s=60, **settings):
    """Runs for a number of rounds rather than for a time, which a busy machine would fill with fewer."""

    def after_round():
        each_round(test.rounds_done)
        if test.rounds_done == rounds:
            raise Enough

    async with connect(url, timeout_s=timeout_s) as client:
        test = Soak(replace(CONFIG, **settings), client, words)
        try:
            await test.run(after_round=after_round)
        except Enough:
            assert test.rounds_done == rounds
    return test


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr("loadgen.soak.runner.MAX_ROUND_S", 0.08)
    monkeypatch.setattr("loadgen.soak.runner.BACK_OFF_S", 0.01)


def outcomes(test, outcome):
    return {check.name: check.detail for check in judge(test) if check.outcome == outcome}


async def test_eight_rounds_with_too_few_readings_are_not_called_too_short(mock, words):
    test = await soak(mock.url, words, rounds=8)
    test.rounds.items[-1] = {"t": test.elapsed_s}  # A short last round has no latencies.
    unchecked = outcomes(test, "not checked")
    assert "there were 8 rounds, but only" in unchecked["Latency drift"]
    assert "no process was read after more than 7" in unchecked["File leak"]


def is_copying(prompt):
    return "\n" in prompt


async def test_a_healthy_server_passes_every_check(mock, words, monkeypatch):
    monkeypatch.setattr("loadgen.soak.runner.MAX_ROUND_S", 0.3)
    mock.itl_s = 0.001
    test = await soak(mock.url, words)
    assert len(outcomes(test, "passed")) == 6
    assert set(test.counts) == {"normal", "canary", "cancel", "bad"}
    assert mock.cancelled > 0
    assert test.canaries.certain == 4


async def test_grpc_says_what_it_could_not_watch(mock, words):
    test = await soak(mock.grpc_url, words)
    assert not outcomes(test, "failed")
    assert {"Memory leak", "File leak"} <= set(outcomes(test, "not checked"))
    assert "Page leak" in outcomes(test, "passed")


async def test_another_server_is_not_passed_on_what_it_hides(words):
    async with Mock(baton=False).serve() as mock:
        test = await soak(mock.url, words, rounds=2)
    assert set(outcomes(test, "not checked")) == {"Page leak", "Memory leak", "File leak", "Latency drift"}


async def test_leaks_of_memory_and_files_are_caught(mock, words):
    def leak(_):
        mock.memory += 30e6
        mock.files += 10

    failed = outcomes(await soak(mock.url, words, leak), "failed")
    assert set(failed) == {"Memory leak", "File leak"}
    assert failed["Memory leak"].startswith("decode-1 went 275 → 350 → 425 MB")


@pytest.mark.parametrize(
    ("device", "leak_mb", "caught"), [("cpu", 0, False), ("cpu", 30, True), ("cuda:0", 0, True)]
)
async def test_a_pool_that_is_touched_late_is_no_leak_and_hides_none(
    mock, words, monkeypatch, device, leak_mb, caught
):
    def observe(pools, status):
        worker = status.workers[1]
        worker.kv_pages_held, worker.kv_pages_cached, worker.device = 50, peak_pages - 50, device
        real_observe(pools, status)

    def grow(number):
        nonlocal peak_pages
        peak_pages += 100 * (number in (5, 8))
        mock.memory += 100e6 * (number in (5, 8)) + leak_mb * 1e6

    peak_pages, real_observe = 50, HostPools.observe
    monkeypatch.setattr(HostPools, "observe", observe)
    assert ("Memory leak" in outcomes(await soak(mock.url, words, grow, rounds=12), "failed")) is caught


async def test_a_worker_that_was_replaced_is_named(mock, words, tmp_path):
    test = await soak(mock.url, words, lambda _: setattr(mock, "decode_worker", "decode-2"), rounds=2)
    (note,) = write_report(test, tmp_path, [], finished=True).notes
    assert note.endswith("during the soak: decode-1.")


async def test_pages_leaked_by_cancels_are_caught(mock, words):
    mock.itl_s, mock.on_cancel = 0.002, lambda: setattr(mock, "leaked_pages", 3)
    failed = outcomes(await soak(mock.url, words, rounds=200, settle=0.2, concurrency=20), "failed")
    assert set(failed) == {"Page leak"}
    assert "decode-1 holds" in failed["Page leak"]


@pytest.mark.parametrize(
    ("fault", "kind"), [("close", "truncated"), ("error", "stream_error"), ("hang", "timeout")]
)
async def test_one_lost_request_fails_the_soak(mock, words, fault, kind):
    faults = []
    mock.fault = lambda prompt: faults.pop() if faults and is_copying(prompt) else None
    test = await soak(mock.url, words, lambda n: n == 1 and faults.append(fault), rounds=50, timeout_s=2)
    assert kind in outcomes(test, "failed")["Lost requests"]
    assert test.counts["lost"] == 1


async def test_being_refused_as_busy_is_not_a_loss(mock, words):
    def refuse(number):
        mock.fault = (lambda _: "busy") if number == 1 else None

    test = await soak(mock.url, words, refuse, rounds=3)
    assert test.counts["refused"] and not outcomes(test, "failed")


async def test_drifting_latency_is_caught(mock, words):
    def slow_down(number):
        mock.ttft_s = 0.6 * (number >= 7)

    assert set(outcomes(await soak(mock.url, words, slow_down, max_drift=1.5), "failed")) == {"Latency drift"}


def changing(mock, affects, position):
    """From the end of the first round, changes a word of the answers to some prompts."""

    def answer(prompt, count):
        words = copy_answer(prompt, count)
        if affects(prompt):
            words[position] = " zebra"
        return words

    return lambda _: setattr(mock, "answer", answer)


@pytest.mark.parametrize(
    ("dtype", "affects", "position", "caught"),
    [
        ("bfloat16", is_copying, -1, True),
        ("bfloat16", lambda prompt: not is_copying(prompt), -1, False),  # as rounding might
        ("bfloat16", lambda prompt: not is_copying(prompt), 0, True),
        ("float32", lambda prompt: not is_copying(prompt), -1, True),
    ],
)
async def test_corruption_is_told_from_rounding(mock, words, dtype, affects, position, caught):
    mock.dtype = dtype
    test = await soak(mock.url, words, changing(mock, affects, position), rounds=200 if caught else 9)
    failed = outcomes(test, "failed")
    if caught:
        assert set(failed) == {"Corrupted answers"} and "zebra" in failed["Corrupted answers"]
    else:
        assert test.canaries.tolerated and not failed


async def test_corruption_that_the_prefix_cache_would_hide_is_caught(mock, words):
    uncached = changing(mock, lambda prompt: mock.prompts.count(prompt) == 1, 0)
    assert "Corrupted answers" in outcomes(await soak(mock.url, words, uncached), "failed")


async def test_a_sampled_canary_is_replayed_with_its_seed_and_fresh_salts(mock, words):
    def is_sampled(prompt):
        return any(body["prompt"] == prompt and "seed" in body for body in mock.bodies)

    def spoil_late(number):
        if len({body.get("cache_salt") for body in mock.bodies if body.get("seed") == 0}) > 2:
            changing(mock, is_sampled, -1)(number)

    failed = outcomes(await soak(mock.url, words, spoil_late, rounds=500), "failed")
    assert "a sampled canary" in failed["Corrupted answers"] and "zebra" in failed["Corrupted answers"]


async def test_the_soak_keeps_no_requests(mock, words):
    def records():
        gc.collect()
        return sum(type(each) is Record for each in gc.get_objects())

    before = records()
    test = await soak(mock.url, words, rounds=3, concurrency=20)
    assert test.counts.total() >= 60 and records() <= before


@pytest.mark.parametrize(
    ("readings", "leaking"),
    [
        ([100 + 10 * n for n in range(20)], True),
        ([100 + 100 * (n // 7) for n in range(20)], True),
        ([min(900, 100 * n) for n in range(20)], False),  # a cache that fills
        ([100 + 200 * (n == 18) for n in range(20)], False),  # a spike
        ([100 + n for n in range(20)], False),
    ],
)
def test_only_lasting_growth_is_a_leak(readings, leaking):
    assert leaks(*thirds(readings), allowed=64) is leaking


@pytest.mark.parametrize(
    ("early", "late", "drifting"),
    [
        ([200, 210, 190, 900, 200], [400, 410, 150, 390, 420], True),
        ([200, 500, 190, 480, 210], [450, 200, 510, 220, 470], False),  # a noisy neighbour
        ([200] * 5, [280] * 5, False),
        ([10] * 5, [40] * 5, False),
    ],
)
def test_only_a_clear_rise_is_drift(early, late, drifting):
    assert drifts([1000] * 5 + early + early + late, allowed_ratio=1.5, floor_ms=50) is drifting


def test_history_stays_bounded_and_even():
    history = Thinned(limit=100)
    for number in range(100_000):
        history.add(number)
    assert history.items == list(range(0, 100_000, 1024))
