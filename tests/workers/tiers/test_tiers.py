"""The cache tiers under the real engine and scheduler. The fake model notices any wrong page."""

import random

import pytest

from cluster.timeouts import DISK_RETRY_S, DISK_STALL_S
from protos.worker_pb2 import Destination
from tests.support.fake_model import answer
from tests.support.proposers import Oracle
from tests.workers.scheduling.test_sparse_pools import KINDS, PAGE, text
from tests.workers.tiers.rig import TieredWorker, ideal_hits

MODELS = {"full": [], **KINDS}


def page_files(folder):
    return sorted(folder.glob("*/??/*"))


@pytest.mark.parametrize("kind", MODELS)
def test_an_evicted_conversation_comes_back_from_host_memory(kind):
    worker = TieredWorker(MODELS[kind], host_pages=400, page_count=24, sequences=2, tier_staging=96)
    first = text(60, 0)
    worker.ask(0, first, 9)
    for number in range(1, 14):
        worker.ask(number, text(70, number), 2)
    assert worker.ask(20, first + answer(first, 9) + text(10, 20), 3) == 68
    assert (worker.counters.host_loaded_tokens, worker.counters.disk_loaded_tokens) == (68, 0)
    worker.assert_clean()


@pytest.mark.parametrize("kind", MODELS)
def test_another_worker_finds_a_prompt_and_its_answer_on_disk(kind, tmp_path):
    prompt = text(130, 0)
    TieredWorker(MODELS[kind], disk=tmp_path).ask(0, prompt, 11)
    worker, turn = TieredWorker(MODELS[kind], disk=tmp_path), prompt + answer(prompt, 11) + text(5, 1)
    assert worker.ask(0, turn, 4, cache_salt=b"other") == 0
    assert worker.ask(1, turn, 4) == worker.counters.disk_loaded_tokens == 140
    worker.assert_clean()


def test_a_stream_resumes_from_what_its_dead_worker_had_written(tmp_path):
    dying, prompt = TieredWorker(disk=tmp_path), text(50, 0)
    dying.submit(0, prompt, 100)
    while len(dying.tokens.get(0, ())) < 60:
        dying.step()
    heir = TieredWorker(disk=tmp_path)
    heir.ask(0, prompt + dying.tokens[0], 40, awaits_kv=True, local_prefill_up_to=16)
    assert heir.counters.prefill_tokens <= 2 * PAGE


@pytest.mark.parametrize("kind", MODELS)
def test_requests_that_share_a_prefix_load_it_once(kind, tmp_path):
    prefix = text(60, 0)
    TieredWorker(MODELS[kind], disk=tmp_path).ask(0, [*prefix, 1], 1)
    worker = TieredWorker(MODELS[kind], disk=tmp_path, page_count=128)
    for number in range(4):
        worker.submit(number, [*prefix, number + 2], 2, awaits_kv=bool(number % 2), local_prefill_up_to=4)
    worker.run()
    assert worker.tokens == {number: answer([*prefix, number + 2], 2) for number in range(4)}
    assert (worker.counters.disk_loaded_tokens, worker.counters.cached_tokens) == (60, 240)
    worker.assert_clean()


def test_a_reservation_is_reported_only_with_all_that_it_loaded(tmp_path):
    prompt = text(100, 0)
    TieredWorker(disk=tmp_path).ask(0, prompt[:60], 1)
    decode, prefill = TieredWorker(disk=tmp_path), TieredWorker()
    decode.submit(0, prompt, 5, awaits_kv=True)
    while not decode.admitted:
        decode.step()
    assert decode.cached == {0: 60}
    prefill.submit(0, prompt, 5, destination=Destination(worker_id="d", address="d", held_tokens=60))
    while prefill.step() | decode.step() | bool(prefill.outbox):
        while prefill.outbox:
            prefill.carry(decode)
    assert prefill.tokens[0] + decode.tokens[0] == answer(prompt, 5)


@pytest.mark.parametrize("damage", ["flipped", "cut", "longer", "swapped", "gone"])
def test_a_bad_file_is_a_miss_from_its_page_on_and_is_written_again(damage, tmp_path):
    prompt = text(81, 0)
    TieredWorker(disk=tmp_path).ask(0, prompt[:41], 1)
    earlier = page_files(tmp_path)
    TieredWorker(disk=tmp_path).ask(0, prompt[:45], 1)
    (victim,) = set(page_files(tmp_path)) - set(earlier)
    TieredWorker(disk=tmp_path).ask(0, prompt, 1)
    good = victim.read_bytes()
    flipped = good[:-3] + bytes([good[-3] ^ 1]) + good[-2:]
    bad = {"flipped": flipped, "cut": good[:-1], "longer": b"x" + good, "swapped": earlier[0].read_bytes()}
    victim.write_bytes(bad[damage]) if damage in bad else victim.unlink()
    assert TieredWorker(disk=tmp_path).ask(0, prompt, 3) == 40
    assert TieredWorker(disk=tmp_path).ask(0, prompt, 3) == 80


def test_streams_go_on_while_the_disk_hangs_and_the_load_gives_up(tmp_path):
    prompt = text(80, 0)
    TieredWorker(disk=tmp_path).ask(0, prompt, 1)
    worker = TieredWorker(disk=tmp_path)
    worker.reads.stuck = worker.writes.stuck = True
    worker.submit(0, prompt, 3)
    worker.ask(1, text(90, 1), 40)
    assert 0 not in worker.tokens
    worker.clock.now += DISK_STALL_S + 1
    worker.run()
    assert worker.tokens[0] == answer(prompt, 3)
    assert not worker.engine.load().open_transfers, "it could never drain"
    worker.reads.stuck = worker.writes.stuck = False
    worker.assert_clean()


def test_a_disk_that_is_slower_than_computing_is_left_alone_for_a_while(tmp_path):
    prompts, writer = [text(41, seed) for seed in range(4)], TieredWorker(disk=tmp_path)
    for number, prompt in enumerate(prompts):
        writer.ask(number, prompt, 1)
    worker = TieredWorker(disk=tmp_path)
    worker.scheduler.tiers.observe(100_000, 1000)
    worker.reads.stuck = True
    worker.submit(0, prompts[0], 1)
    worker.run()
    worker.clock.now += 1  # Computing it would take 0.4 s.
    worker.reads.stuck = False
    worker.run()
    assert worker.cached[0] == 40
    assert worker.ask(1, prompts[1], 1) == 0
    worker.clock.now += DISK_RETRY_S + 1
    assert worker.ask(2, prompts[2], 1) == 40


def test_the_device_and_the_host_tier_add_up_to_one_lru():
    chance, conversations, prompts = random.Random(0), [[] for _ in range(12)], []
    for number in range(300):
        conversation = chance.choice(conversations)
        conversation[:] = (conversation if len(conversation) < 100 else []) + text(
            chance.randint(8, 30), number
        )
        prompts.append(list(conversation))
    worker = TieredWorker(host_pages=100, page_count=100)
    hits = sum(worker.ask(number, prompt, 1) for number, prompt in enumerate(prompts))
    assert hits > 0.9 * ideal_hits(prompts, 200) > 1.3 * ideal_hits(prompts, 100)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "seeds", [range(5), pytest.param(range(5, 200), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_answers_are_right_whenever_copies_end(kind, seeds, tmp_path):
    """Scarce pages, cancels, hand-offs, speculation and a small disk, with copies that end at random."""
    loaded = 0
    for seed in seeds:
        print("seed", seed)
        loaded += _mix(MODELS[kind], seed, tmp_path / str(seed))
    assert loaded > 20 * len(seeds)


def _mix(retentions, seed, folder):
    chance = random.Random(seed)
    tiers = chance.choice([{"host_pages": 60}, {"disk": folder}, {"host_pages": 30, "disk": folder}])
    sizes = {"page_count": chance.choice([30, 50]), "sequences": chance.choice([2, 4]), "seed": seed}
    sizes |= {"tier_staging": chance.choice([16, 48]), "disk_bytes": chance.choice([80, 800]) * 4096}
    speculates = not any(retention.recurrent for retention in retentions) and chance.random() < 0.4
    decode, prefill = (
        TieredWorker(retentions, overlaps=chance.random() < 0.5, proposer=proposer, **tiers, **sizes)
        for proposer in (Oracle("random", seed=seed) if speculates else None, None)
    )
    conversations, asked, remote = [text(8, 0) for _ in range(6)], {}, set()

    def turn():
        busy = decode.step() | prefill.step()
        for number in remote & set(decode.admitted):
            remote.remove(number)
            if number in asked:
                held = Destination(worker_id="d", address="d", held_tokens=decode.cached.get(number, 0))
                prefill.submit(number, *asked[number], destination=held)
        while prefill.outbox and chance.random() < 0.7:
            prefill.carry(decode)
        return busy or prefill.outbox or not (decode.engine.inbox.empty() and prefill.engine.inbox.empty())

    for number in range(40):
        conversation = chance.choice(conversations)
        conversation[:] = conversation[: 8 if len(conversation) > 70 else None] + text(
            chance.randint(1, 20), number
        )
        asked[number] = prompt, count = list(conversation), chance.randint(2, 14)
        conversation += answer(prompt, count)
        if hands_off := chance.random() < 0.4:
            remote.add(number)
        decode.submit(number, prompt, count, awaits_kv=hands_off, background=chance.random() < 0.1)
        for _ in range(chance.randrange(25)):
            turn()
        if chance.random() < 0.15 and asked.pop(victim := chance.randint(max(0, number - 3), number), None):
            decode.command(cancels=[victim])
            prefill.command(cancels=[victim])
    for _ in range(20_000):
        if not turn():
            break
    for number, (prompt, count) in asked.items():
        if number not in decode.returned:
            assert prefill.tokens.get(number, []) + decode.tokens[number] == answer(prompt, count)
    decode.assert_clean()
    prefill.assert_clean()
    return sum(
        each.counters.host_loaded_tokens + each.counters.disk_loaded_tokens for each in (decode, prefill)
    )
