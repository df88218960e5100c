"""The loop at the heart of a worker: take messages, plan, run, commit, report.

One thread runs it, and only that thread touches the scheduler and the pages. gRPC threads, KV transfer, the
cache tiers and the grammar compiler reach it through `inbox`, and it answers through each session's
`reports`. The routers' admission limit and the staging caps bound the inbox. Reports pile up only for a
router that has stopped reading, until Serve replaces it.
"""

import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from typing import Protocol

from cluster.errors import InvalidRequest
from cluster.timeouts import ENGINE_WAKE_S
from protos.rank_pb2 import ChunkReceived, ChunkSent, Send, Store, TransferEvent
from protos.worker_pb2 import Commands, Load, Submit
from workers.engine.reports import Reports, RouterSession
from workers.runner.batch import ForwardBatch, Step
from workers.sampling.draw import Draw
from workers.sampling.processors import LogitsProcessor
from workers.scheduling import sequence as scheduling
from workers.scheduling.load import capacity_of, load_of
from workers.scheduling.plan import StepPlan
from workers.scheduling.scheduler import Scheduler

GRAMMAR_THREADS = 2
# While streams only grow, routers hear of the capacity this often. Any other change reaches them at once.
CAPACITY_EVERY_STEPS = 16


class Executor(Protocol):
    overlaps: bool  # whether `execute` returns while the step still runs

    def execute(
        self,
        stores: Sequence[Store],
        sends: Sequence[Send],
        batch: ForwardBatch | None,
        draws: Sequence[Draw],
    ) -> Step | None: ...


@dataclass(frozen=True, slots=True)
class SessionMessage:
    session: RouterSession
    commands: Commands | None  # None once the stream has ended


@dataclass(frozen=True, slots=True)
class GrammarCompiled:
    submit: Submit
    processor: Future[LogitsProcessor]


Message = SessionMessage | TransferEvent | GrammarCompiled | Callable[[], None]
Inbox = queue.SimpleQueue[Message]


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        inbox: Inbox,
        vocab_size: int,
        build_processor: Callable[[Submit], LogitsProcessor],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.inbox = inbox
        self._scheduler = scheduler
        self._executor = executor
        self._vocab_size = vocab_size
        self._build_processor = build_processor
        self._clock = clock
        self._reports = Reports()
        self._compiler = ThreadPoolExecutor(GRAMMAR_THREADS, thread_name_prefix="grammar")
        self._compiling: dict[int, Future[LogitsProcessor]] = {}
        self._stores: list[Store] = []
        self._in_flight: list[tuple[StepPlan, Step]] = []
        self._step_began = 0.0  # A step that overlaps another is timed from that one's end.
        self._next_sweep = 0.0
        self._turns = 0
        self._reported_state: tuple[int, float] | None = None
        self._pages_lacking = 0

    def run(self) -> None:
        while True:
            if not self.step():
                self._wait_for_message()

    def step(self) -> bool:
        """Runs one turn of the loop. Returns False if there was nothing to compute."""
        now = self._clock()
        self._turns += 1
        while not self.inbox.empty():
            self._handle(self.inbox.get(), now)
        self._expire_leases(now)

        if not self._in_flight:
            self._step_began = now
        plan = self._scheduler.plan(now)
        for attempt_id, tokens in plan.cached.items():
            self._reports.about(attempt_id).cached_tokens[attempt_id] = tokens
        for attempt_id in plan.admitted:
            self._reports.about(attempt_id).admitted.append(attempt_id)
        for attempt_id in plan.returned:
            self._reports.give_back(attempt_id)
        self._report_capacity()
        self._reports.flush()

        stores, self._stores = self._stores, []
        self._scheduler.tiers.launch(partial(plan.written_pages, stores, self._scheduler.pool.page_size))
        if step := self._executor.execute(stores, plan.sends, plan.batch, plan.draws):
            self._in_flight.append((plan, step))
        if not self._in_flight:
            return False
        left_running = bool(step) and self._executor.overlaps and not plan.blocks_next
        while len(self._in_flight) > left_running:
            self._commit(*self._in_flight.pop(0))
        self._scheduler.counters.busy_seconds += self._clock() - now
        return True

    def receive(self, session: RouterSession, commands: Commands) -> None:
        """For a session's thread, which can wait for the disk tier as the engine must not."""
        for submit in commands.submits:
            self._scheduler.tiers.look_up(submit.token_ids, submit.cache_salt)
        self.inbox.put(SessionMessage(session, commands))

    def load(self) -> Load:
        """Any thread may call this."""
        load = load_of(self._scheduler)
        load.waiting += len(self._compiling)
        load.open_transfers += len(self._stores)
        load.kv_pages_lacking = self._pages_lacking
        load.turns = self._turns
        load.counters.update(asdict(self._scheduler.counters))
        return load

    def _report_capacity(self) -> None:
        scheduler = self._scheduler
        state = scheduler.version, scheduler.counters.steps // CAPACITY_EVERY_STEPS
        if state != self._reported_state:
            self._reported_state, capacity = state, capacity_of(scheduler)
            self._pages_lacking = max(0, -capacity.classes[-1].free_kv_tokens // scheduler.pool.page_size)
            self._reports.add_capacity(capacity)

    def _commit(self, plan: StepPlan, step: Step) -> None:
        output, began = step.result(), self._step_began
        self._step_began = self._clock()
        for row, reason in output.failures.items():
            self._fail(plan.sampled[row].attempt_id, reason, invalid=True)
        for (sequence, position), logprobs in zip(plan.logprob_owners, output.prompt_logprobs, strict=True):
            if not sequence.finished:
                self._reports.add_logprobs(sequence.attempt_id, position, [logprobs])
        for row, drawn in output.logprobs.items():
            if not (sequence := plan.sampled[row]).finished:
                self._reports.add_logprobs(sequence.attempt_id, len(sequence.tokens), drawn)
        for row, vector in output.vectors.items():
            if not (sequence := plan.sampled[row]).finished:
                self._reports.about(sequence.attempt_id).vectors[sequence.attempt_id] = vector
                self._scheduler.cancel(sequence.attempt_id)
        self._reports.add_tokens(self._scheduler.commit(plan, output.token_ids, self._step_began - began))
        self._reports.flush()

    def _wait_for_message(self) -> None:
        timeout = min(self._scheduler.wake_at(), self._next_sweep) - self._clock()
        try:
            message = self.inbox.get(timeout=max(timeout, 0))
        except queue.Empty:
            return
        self._handle(message, self._clock())

    def _handle(self, message: Message, now: float) -> None:
        if callable(message):
            message()
        elif isinstance(message, GrammarCompiled):
            if self._compiling.get(message.submit.attempt_id) is message.processor:
                del self._compiling[message.submit.attempt_id]
                self._add(message.submit, lambda _: message.processor.result(), now)
        elif isinstance(message, TransferEvent):
            if message.HasField("received"):
                self._chunk_received(message.received)
            elif message.HasField("sent"):
                self._chunk_sent(message.sent, now)
        elif message.commands is None:
            for attempt_id in [t for t, owner in self._reports.owners.items() if owner is message.session]:
                self._drop(attempt_id)
            self._reports.serials.pop(message.session, None)
        else:
            if message.commands.serial:
                self._reports.serials[message.session], self._reported_state = message.commands.serial, None
            for submit in message.commands.submits:
                self._submit(message.session, submit, now)
            for attempt_id in message.commands.local_prefills:
                self._scheduler.prefill_locally(attempt_id)
            for attempt_id in message.commands.recalls:
                self._recall(attempt_id)
            for attempt_id in message.commands.cancels:
                self._drop(attempt_id)
            for attempt_id in message.commands.renewals:
                self._scheduler.renew(attempt_id, now)

    def _submit(self, session: RouterSession, submit: Submit, now: float) -> None:
        if submit.attempt_id in self._reports.owners:
            return
        self._reports.owners[submit.attempt_id] = session
        if submit.logits_processing.grammar:
            processor = self._compiling[submit.attempt_id] = self._compiler.submit(
                self._build_processor, submit
            )
            processor.add_done_callback(lambda _: self.inbox.put(GrammarCompiled(submit, processor)))
        else:
            self._add(submit, self._build_processor, now)

    def _add(self, submit: Submit, processor_of: Callable[[Submit], LogitsProcessor], now: float) -> None:
        sequence = scheduling.Sequence.submitted(submit, self._vocab_size)
        try:
            if max(sequence.tokens, default=0) >= self._vocab_size:
                raise InvalidRequest("a token is outside the vocabulary")
            if submit.HasField("logits_processing"):
                sequence.processor = processor_of(submit)
            self._scheduler.add(sequence, now)
        except InvalidRequest as error:
            self._fail(submit.attempt_id, str(error), invalid=True)

    def _recall(self, attempt_id: int) -> None:
        if attempt_id in self._compiling:
            self._reports.give_back(attempt_id)
            self._drop(attempt_id)
        else:
            self._scheduler.recall(attempt_id)

    def _chunk_received(self, received: ChunkReceived) -> None:
        chunk = received.chunk
        slots, complete = self._scheduler.receive(received)
        self._stores.append(Store(buffer_id=received.buffer_id, slots=slots, group=chunk.group))
        entry_bytes = self._scheduler.limits.groups[chunk.group].entry_bytes
        self._scheduler.counters.kv_transfer_bytes += chunk.token_count * entry_bytes
        if complete:
            self._reports.about(chunk.attempt_id).kv_received.append(chunk.attempt_id)

    def _chunk_sent(self, sent: ChunkSent, now: float) -> None:
        attempt_id = self._scheduler.window.close(sent.send_id, now)
        if sent.failure:
            self._fail(attempt_id, sent.failure)

    def _expire_leases(self, now: float) -> None:
        if now >= self._next_sweep:
            self._next_sweep = now + ENGINE_WAKE_S
            for attempt_id in self._scheduler.expire(now):
                self._fail(attempt_id, "its lease expired")

    def _fail(self, attempt_id: int, reason: str, *, invalid: bool = False) -> None:
        if attempt_id in self._reports.owners:
            self._reports.about(attempt_id).failures.add(
                attempt_id=attempt_id, reason=reason, invalid=invalid
            )
            self._drop(attempt_id)

    def _drop(self, attempt_id: int) -> None:
        self._scheduler.cancel(attempt_id)
        self._reports.owners.pop(attempt_id, None)
        if processor := self._compiling.pop(attempt_id, None):
            processor.cancel()
