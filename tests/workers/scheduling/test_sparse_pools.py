"""Sliding windows and recurrent states, on the fake model.

A window's entry is a checksum of all tokens up to its own, and so is a state. So a page of another sequence,
or a state from another position, is noticed at the step that reads it.
"""

import random
import zlib

import numpy as np
import pytest

from cluster.model.cache_spec import RECURRENT, Retention
from cluster.model.pools import step_pages
from protos.worker_pb2 import Destination
from tests.support.fake_model import UNWRITTEN, VOCAB, FakeWorker, answer
from workers.kv_cache.sparse_pool import SparseLimits
from workers.scheduling.limits import TransferGroup

PAGE, STATE_TOKENS = 4, 10
WINDOW = Retention(10)
KINDS = {
    "window": [WINDOW],
    "wide window": [Retention(50)],
    "state": [RECURRENT],
    "all": [Retention(3), RECURRENT, WINDOW],
}


def checksum(context):
    return zlib.crc32(np.array(context, np.int64).tobytes())


class SparseWorker(FakeWorker):
    def __init__(self, retentions, sequences=8, **limits):
        limits = {"max_batch_size": 8, "max_step_tokens": 16, "staging_tokens": 32} | limits
        sparse = []
        for retention in retentions:
            capacity = sequences * retention.kept_pages(PAGE)
            pages = (
                1
                + capacity
                + step_pages(retention, PAGE, limits["max_batch_size"], limits["max_step_tokens"])
            )
            sparse.append(
                SparseLimits(retention, pages, capacity, 0 if limits.get("cache_pages") == 0 else pages)
            )
        groups = [TransferGroup(n, STATE_TOKENS if r.recurrent else 1) for n, r in enumerate(retentions)]
        super().__init__(sparse=tuple(sparse), groups=(TransferGroup(), *groups), **limits)
        self._pools = [
            np.full(each.pages * (1 if each.retention.recurrent else PAGE), UNWRITTEN) for each in sparse
        ]

    def execute(self, stores, sends, batch, draws):
        for store in (store for store in stores if store.group):
            entries = self._buffers.pop(store.buffer_id)
            if store.slots:
                self._pools[store.group - 1][list(store.slots)] = entries
        self.outbox += [(send, self._pools[send.group - 1][list(send.slots)]) for send in sends if send.group]
        full = ([each for each in messages if not each.group] for messages in (stores, sends))
        step = super().execute(*full, batch, draws)
        batch = batch and self.batches[-1]
        for number, limits in enumerate(self.limits.sparse if batch else ()):
            for sequence, table in enumerate(batch.sparse_tables[number]):
                rows = range(*batch.query_starts[sequence : sequence + 2])
                context = self._context(batch, rows[-1]).tolist()
                if limits.retention.recurrent:
                    self._recur(self._pools[number], table, context, len(context) - len(rows))
                else:
                    self._attend(
                        self._pools[number], table, context, batch.sparse_slots[number, rows], limits
                    )
        return step

    def _recur(self, states, table, context, start):
        assert not start or states[table[(start - 1) // PAGE]] == checksum(context[:start])
        assert table[(len(context) - 1) // PAGE]
        for page in range(start // PAGE, (len(context) - 1) // PAGE + 1):
            states[table[page]] = checksum(context[: (page + 1) * PAGE])

    def _attend(self, entries, table, context, slots, limits):
        start = len(context) - len(slots)
        assert slots.min() >= PAGE
        entries[slots] = [checksum(context[: position + 1]) for position in range(start, len(context))]
        for position in range(max(0, start + 1 - limits.retention.window), len(context)):
            assert entries[table[position // PAGE] * PAGE + position % PAGE] == checksum(
                context[: position + 1]
            )

    def held(self):
        pools = zip(self.limits.sparse, self.scheduler.pool.sparse, strict=True)
        return [limits.pages - 1 - pool.allocator.free for limits, pool in pools]

    def assert_clean(self):
        super().assert_clean()
        assert not any(self.held())
        assert all(pool.free_sequences is None for pool in self.scheduler.pool.sparse)

    def ask(self, attempt_id, prompt, max_tokens):
        """Returns the tokens that came from the prefix cache."""
        self.submit(attempt_id, prompt, max_tokens)
        self.run()
        assert self.tokens[attempt_id] == answer(prompt, max_tokens)
        return self.cached.get(attempt_id, 0)


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB), k=length)


def hand_off(prefill, decode, attempt_id, prompt, max_tokens):
    destination = Destination(worker_id="d", address="d:1", held_tokens=decode.cached.get(attempt_id, 0))
    prefill.submit(attempt_id, prompt, max_tokens, destination=destination)


def test_a_long_sequence_holds_only_its_window_and_two_states():
    worker = SparseWorker([WINDOW, RECURRENT])
    worker.submit(1, text(150, 0), 60)
    while worker.step():
        assert all(held <= most for held, most in zip(worker.held(), (4, 2), strict=True))
    assert worker.tokens[1] == answer(text(150, 0), 60)
    worker.assert_clean()


def test_only_the_window_and_the_last_state_are_sent():
    prefill, decode, prompt, sent = (
        *(SparseWorker([WINDOW, RECURRENT]) for _ in "pd"),
        text(150, 1),
        [0, 0, 0],
    )
    decode.submit(1, prompt, 9, awaits_kv=True)
    decode.run()
    hand_off(prefill, decode, 1, prompt, 9)
    while prefill.step() or prefill.outbox:
        while prefill.outbox:
            sent[prefill.outbox[0][0].group] += len(prefill.outbox[0][1])
            prefill.carry(decode)
    decode.run()
    assert sent == [150, 14, 1]
    assert prefill.tokens[1] + decode.tokens[1] == answer(prompt, 9)


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversations_next_turn_hits_the_cache(kind):
    worker, prompt = SparseWorker(KINDS[kind]), text(61, 2)
    worker.ask(1, prompt, 42)
    assert worker.ask(2, prompt + answer(prompt, 42) + text(9, 3), 5) == 100
    # This template rewrites the last answer, and the few tokens before it.
    assert worker.ask(3, prompt[:-5] + text(30, 4), 5) >= 52


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_prefix_is_kept_from_its_second_use_on(kind):
    worker, system = SparseWorker(KINDS[kind], page_count=400), text(41, 5)
    hits = [worker.ask(number, system + text(90, number), 2) for number in range(1, 5)]
    assert hits[2:] == [40, 40]


def test_sequences_inside_the_window_count_their_common_prefix_once():
    worker, system = SparseWorker([Retention(100)], sequences=2, page_count=400), text(64, 8)
    worker.ask(1, [*system, 0], 1)
    for number in range(2, 8):
        worker.submit(number, [*system, number], 8)
    for _ in range(6):
        worker.step()
    assert all(worker.tokens.get(number) for number in range(2, 8))
    worker.run()
    worker.assert_clean()


def test_a_foreground_request_takes_a_background_ones_states():
    worker = SparseWorker([RECURRENT], sequences=1, page_count=400)
    worker.submit(1, text(9, 6), 500, background=True)
    worker.step()
    worker.submit(2, text(9, 7), 3)
    for _ in range(12):
        worker.step()
    assert worker.tokens[2] == answer(text(9, 7), 3) and worker.counters.preemptions == 1
    worker.run()
    assert worker.tokens[1] == answer(text(9, 6), 500)


@pytest.mark.parametrize("kind", KINDS)
def test_padded_batches_fit_the_sparse_pools(kind):
    worker = SparseWorker(KINDS[kind], sequences=3, batching="static", batch_wait=0, cache_pages=0)
    for number in range(1, 7):
        worker.submit(number, text(5 * number, number), 6)
    worker.run()
    assert worker.tokens == {number: answer(text(5 * number, number), 6) for number in range(1, 7)}
    worker.assert_clean()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(12))
def test_any_traffic_gives_exact_answers_and_leaves_nothing_held(kind, seed):
    rng = random.Random(seed)
    limits = {"page_count": rng.choice([30, 200]), "overlaps": rng.random() < 0.5, "assumed_answer_tokens": 1}
    limits |= {"sequences": rng.choice([1, 2, 8])} | ({"cache_pages": 0} if seed % 4 == 0 else {})
    prefill, decode = SparseWorker(KINDS[kind], **limits), SparseWorker(KINDS[kind], **limits)
    history, wanted, unplaced, reserving = [text(30, seed)], {}, {}, set()
    for turn in range(3000):
        if turn < 240 and turn % 8 == 0:
            base = rng.choice(history)
            prompt = (
                base[: rng.choice([len(base), rng.randrange(len(base))])] + text(rng.randint(1, 20), turn)
            )[:70]
            count, remote, number = rng.randint(2, 40), rng.random() < 0.7, turn + 1
            history.append(prompt + answer(prompt, count))
            wanted[number] = prompt, count
            unplaced[number] = {"awaits_kv": remote, "background": rng.random() < 0.2, "stop_ids": [VOCAB]}
        for number, fields in unplaced.items():
            decode.submit(number, *wanted[number], **fields)
            reserving |= {number} if fields["awaits_kv"] else set()
        unplaced = {}
        decode.step()
        for number in reserving & set(decode.admitted) - set(decode.returned):
            reserving.remove(number)
            if rng.random() < 0.2:
                decode.command(local_prefills=[number])
            else:
                hand_off(prefill, decode, number, *wanted[number])
        while decode.returned:  # A router would make a new attempt.
            number = decode.returned.pop()
            prefill.command(cancels=[number])
            reserving.discard(number)
            wanted[number + 1000], unplaced[number + 1000] = wanted.pop(number), {"awaits_kv": True}
        prefill.step()
        while prefill.outbox and rng.random() < 0.7:
            prefill.carry(decode, rng.randrange(len(prefill.outbox)), copies=rng.choice([1, 1, 2]))
        if turn > 240 and not (decode.scheduler.sequences or prefill.outbox or unplaced):
            break
    prefill.run()
    decode.run()
    for number, (prompt, count) in wanted.items():
        assert prefill.tokens.get(number, []) + decode.tokens.get(number, []) == answer(prompt, count)
    prefill.assert_clean()
    decode.assert_clean()
