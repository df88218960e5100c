"""A model whose answers can be worked out by hand, behind the real engine and scheduler.

A token's KV is its own id. The next token is a checksum of the KV that the batch's page table points to,
so a wrong page, a missing chunk or a stale slot changes the answer.
"""

import zlib
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from protos.rank_pb2 import ChunkReceived, ChunkSent, TransferEvent
from protos.worker_pb2 import Commands, Logprobs, Submit
from workers.engine.loop import Engine, Inbox, SessionMessage
from workers.engine.reports import RouterSession
from workers.kv_cache.staging_space import header_of
from workers.runner.batch import StepOutput
from workers.scheduling.limits import SchedulerLimits
from workers.scheduling.padded import PaddedScheduler
from workers.scheduling.scheduler import Scheduler

VOCAB = 97
UNWRITTEN = -7


def next_token(context):
    return zlib.crc32(np.array(context, np.int64).tobytes()) % VOCAB


def answer(prompt, max_tokens, stop_ids=()):
    tokens = []
    while len(tokens) < max_tokens and not (tokens and tokens[-1] in stop_ids):
        tokens.append(next_token([*prompt, *tokens]))
    return tokens


def logprob(context, token):
    return -float((next_token(context) + token) % VOCAB)


def _first_rows(batch):
    return (batch.proposed + 1).cumsum() - batch.proposed - 1


class FakeProcessor:
    """Checks that it is shown real tokens, and fails at the position that its `min_tokens` names."""

    def __init__(self, submit):
        self.fails_at = submit.logits_processing.min_tokens
        self.has_grammar = bool(submit.logits_processing.grammar)

    def forced_after(self, tokens):
        return []


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@dataclass
class FinishedStep:
    output: StepOutput

    def result(self):
        return self.output


class FakeWorker:
    """An engine on the fake model. Its sends wait in `outbox` until a test carries or fails them."""

    def __init__(
        self,
        clock=None,
        *,
        batching="continuous",
        batch_wait=None,
        overlaps=False,
        processor=FakeProcessor,
        proposer=None,
        **limits,
    ):
        limits = {"page_count": 64, "page_size": 4, "max_model_len": 10_000, "max_batch_size": 8} | limits
        limits.setdefault("max_step_tokens", 32)
        limits.setdefault("cache_pages", limits["page_count"] if batching == "continuous" else 0)
        self.limits = SchedulerLimits(**{"staging_tokens": 2 * limits["max_step_tokens"]} | limits)
        self.clock = clock or Clock()
        self.overlaps = overlaps
        if batching == "continuous":
            self.scheduler = Scheduler(self.limits, proposer)
        else:
            self.scheduler = PaddedScheduler(self.limits, batching, batch_wait)
        self.counters = self.scheduler.counters
        self.engine = Engine(self.scheduler, self, Inbox(), VOCAB, processor, self.clock)
        self.session = RouterSession()
        self.outbox, self.batches, self.kv_received, self.logprobs = [], [], [], {}
        self.returned, self.capacity = [], None
        self.tokens, self.admitted, self.failures, self.cached = {}, [], {}, {}
        self._cache = np.full((self.limits.page_count, self.limits.page_size), UNWRITTEN)
        self._buffers, self._buffer_count, self._sampled = {}, 0, []

    def execute(self, stores, sends, batch, draws):
        slots = self._cache.reshape(-1)
        for store in stores:
            kv = self._buffers.pop(store.buffer_id)
            if store.slots:
                slots[list(store.slots)] = kv
        self.outbox += [(send, slots[list(send.slots)]) for send in sends]
        assert sum(len(kv) for _, kv in self.outbox) <= self.limits.staging_tokens
        if batch is None:
            return None
        batch, shifts = self._placed(batch)
        proposed = batch.proposed.tolist() or [0] * len(draws)
        self._check(batch)
        self.batches.append(batch)
        slots[batch.slots] = batch.token_ids
        rows = batch.sample_rows[np.cumsum([0, *proposed])[:-1] + np.arange(len(draws))]
        contexts = [self._context(batch, row) for row in rows]
        token_ids, failures = self.draw(contexts, draws)
        for row, count, drawn in zip(rows, proposed, token_ids, strict=True):
            while len(drawn) <= count and drawn[-1] == batch.token_ids[row + len(drawn)]:
                drawn.append(next_token(self._context(batch, row + len(drawn))))
        self._sampled, found = token_ids, StepOutput(token_ids, failures=failures)
        for index, (row, draw) in enumerate(zip(rows, draws, strict=True)):
            context, drawn = contexts[index], token_ids[index]
            assert draw.position + shifts[row] == len(context) and row + 1 in batch.query_starts
            if draw.top_logprobs is not None:
                found.logprobs[index] = [
                    Logprobs(logprob=logprob([*context, *drawn[:i]], token)) for i, token in enumerate(drawn)
                ]
            if draw.processor:
                unheard = self.overlaps and not draw.processor.has_grammar and not proposed[index]
                assert list(draw.tokens) in [context.tolist(), context.tolist()[: len(context) - unheard]]
                assert not shifts[row]
        for row, target in zip(batch.logprob_rows, batch.logprob_targets, strict=True):
            found.prompt_logprobs.append(Logprobs(logprob=logprob(self._context(batch, row), target)))
        return FinishedStep(found)

    def draw(self, contexts, draws):
        """Each draw's tokens, and the reasons of those that failed."""
        failed = [
            n for n, draw in enumerate(draws) if draw.processor and draw.processor.fails_at == draw.position
        ]
        return [[next_token(context)] for context in contexts], dict.fromkeys(failed, "the grammar gave up")

    def _placed(self, planned):
        """Does what a device does with tokens that follow the previous step's. Also returns their shifts."""
        batch, shifts = deepcopy(planned), np.zeros_like(planned.positions)
        chain_ends = dict(zip(_first_rows(planned), (planned.proposed + 1).cumsum(), strict=True))
        for row in np.flatnonzero(planned.token_ids < 0):
            *accepted, batch.token_ids[row] = self._sampled[-1 - planned.token_ids[row]]
            shifts[row : chain_ends.get(row, row + 1)] = len(accepted)
        for row in np.flatnonzero(shifts):
            batch.positions[row] += shifts[row]
            batch.context_lens[row] += shifts[row]
            page, offset = divmod(batch.positions[row], self.limits.page_size)
            batch.slots[row] = batch.page_table[row, page] * self.limits.page_size + offset
            batch.sparse_slots[..., row : row + 1] = (
                batch.sparse_tables[:, row, page, None] * self.limits.page_size + offset
                if batch.sparse_tables.size
                else 0
            )
        return batch, shifts

    def _context(self, batch, row):
        sequence = batch.query_starts.searchsorted(row, side="right") - 1
        return self._cache[batch.page_table[sequence]].reshape(-1)[: batch.positions[row] + 1]

    def _check(self, batch):
        counts = [stop - start for start, stop in pairwise(batch.query_starts.tolist())]
        assert min(counts) >= 1 and sum(counts) <= self.limits.max_step_tokens
        assert len(counts) <= self.limits.max_batch_size
        assert sorted(counts, key=lambda count: count > 1) == counts
        assert batch.positions.max() < self.limits.max_model_len
        last = (batch.proposed + 1).cumsum() - 1 if len(batch.proposed) else slice(None)  # of each chain
        tables, lengths = batch.page_table[last].tolist(), batch.context_lens[last].tolist()
        used = [
            page
            for pages, length in zip(tables, lengths, strict=True)
            for page in pages[: -(-length // self.limits.page_size)]
        ]
        written = {slot // self.limits.page_size for slot in batch.slots.tolist()}
        assert all(used.count(page) == 1 for page in written), "a shared page is written"
        assert len(set(batch.slots.tolist())) == sum(counts)

    def command(self, **commands):
        self.engine.inbox.put(SessionMessage(self.session, Commands(**commands)))

    def submit(self, attempt_id, prompt, max_tokens, **fields):
        self.command(
            submits=[Submit(attempt_id=attempt_id, token_ids=prompt, max_tokens=max_tokens, **fields)]
        )

    def carry(self, receiver, index=0, copies=1):
        """Delivers a send to `receiver`, or fails it if that is None."""
        send, kv = self.outbox.pop(index)
        for _ in range(copies if receiver else 0):
            receiver._buffer_count += 1
            receiver._buffers[receiver._buffer_count] = kv
            chunk = header_of(send)
            receiver.engine.inbox.put(
                TransferEvent(received=ChunkReceived(buffer_id=receiver._buffer_count, chunk=chunk))
            )
        sent = ChunkSent(send_id=send.send_id, failure="" if receiver else "the channel broke")
        self.engine.inbox.put(TransferEvent(sent=sent))

    def step(self):
        """Steps the engine and collects its reports, as a router would."""
        worked = self.engine.step()
        while not self.session.reports.empty():
            report = self.session.reports.get()
            self.admitted += report.admitted
            self.kv_received += report.kv_received
            self.logprobs |= {(each.attempt_id, each.position): each.logprob for each in report.logprobs}
            self.returned += report.returned
            self.capacity = report.capacity if report.HasField("capacity") else self.capacity
            self.cached |= report.cached_tokens
            self.failures |= {failure.attempt_id: failure.reason for failure in report.failures}
            for attempt_id, token in zip(report.attempt_ids, report.token_ids, strict=True):
                self.tokens.setdefault(attempt_id, []).append(token)
        return worked

    def run(self, most_steps=20_000):
        for _ in range(most_steps):
            if not self.step():
                return
        raise AssertionError("the engine never fell idle")

    def assert_clean(self):
        load = self.engine.load()
        assert (load.waiting, load.running, load.kv_pages_held, load.open_transfers) == (0, 0, 0, 0)
        assert not self._buffers
