"""A worker in a simulation: the real engine and scheduler, over a device that only keeps time.

One turn of the engine's loop is one event. The worker's own clock runs ahead of the cluster's during a turn,
by Python's work and by the wait for a step, and the next turn is scheduled for that time. The engine reads
its inbox only as a turn begins, so it misses nothing meanwhile. Its ranks count as one, with one head.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from cluster.timeouts import ENGINE_WAKE_S
from loadgen.simulation.clock import VirtualClock
from loadgen.simulation.cost.model import WorkerCost
from loadgen.simulation.wire import Port
from protos.control_pb2 import Member
from protos.rank_pb2 import Send, Store, TransferEvent
from protos.worker_pb2 import Submit
from workers.engine.loop import Engine, Inbox, SessionMessage
from workers.runner.batch import ForwardBatch, StepOutput
from workers.sampling.draw import Draw
from workers.scheduling.scheduler import Scheduler

# No table has a row for each token, so ids can be plentiful enough to give each passage its own.
VOCAB_SIZE = 2**31 - 1
# The model draws STOP_ID at the position that equals the request's seed, and ANSWER_ID everywhere else.
STOP_ID, ANSWER_ID, FIRST_PROMPT_ID = 1, 2, 3
# An engine whose time to wake has passed would spin. This keeps the clock moving.
LEAST_SLEEP_S = 1e-4


class SimulatedWorker:
    """It is also its engine's `Executor`. Work runs in the order of its launch, as on one CUDA stream."""

    def __init__(
        self,
        member: Member,
        scheduler: Scheduler,
        cost: WorkerCost,
        clock: VirtualClock,
        send: Callable[[Port, Send], None],
        acceptance: float = 0.0,
    ) -> None:
        """Each proposal is right with the chance `acceptance`."""
        self.member = member
        self.scheduler = scheduler
        self.overlaps = cost.on_gpu
        self.now = self.started_at = clock.now
        self.left_at: float | None = None
        self.device_seconds = 0.0
        self.stream_cutters: list[Callable[[], None]] = []  # One for each router's stream.
        self.port = Port(member.node, cost, scheduler.limits.staging_tokens, self.deliver, clock)
        self.engine = Engine(scheduler, self, Inbox(), VOCAB_SIZE, _no_processor, lambda: self.now)
        self._cost = cost
        self._clock = clock
        self._send = send
        self._acceptance, self._chance = acceptance, random.Random(member.id)
        self._accepted: list[int] = []  # by draw, if the latest step had proposals
        self._device_free_at = 0.0
        self._asleep = True
        self._due = 0  # Only the turn with this number may run, so a message cancels the timer.

    def deliver(self, message: SessionMessage | TransferEvent) -> None:
        self.engine.inbox.put(message)
        if self._asleep:
            self._schedule_turn(self.now, asleep=False)

    def cut_streams(self) -> None:
        cutters, self.stream_cutters = self.stream_cutters, []
        for cut in cutters:
            cut()

    def end(self) -> None:
        self.left_at = self._clock.now
        self.port.close()
        self.cut_streams()

    def execute(
        self,
        stores: Sequence[Store],
        sends: Sequence[Send],
        batch: ForwardBatch | None,
        draws: Sequence[Draw],
    ) -> "_DeviceStep | None":
        for store in stores:
            self._clock.at(self.now, self.port.take, store.buffer_id)
        for send in sends:  # A chunk can leave once its gather has run, which is after any step before it.
            self._clock.at(max(self.now, self._device_free_at), self._send, self.port, send)
        if batch is None:
            return None
        query_lens = batch.query_starts[1:] - batch.query_starts[:-1]
        seconds = self._cost.step_seconds(query_lens, batch.context_lens, len(batch.sample_rows))
        seconds += self._cost.draft_seconds(query_lens, batch.context_lens, batch.proposed)
        self.now += self._cost.host_seconds(len(batch.context_lens))
        self._device_free_at = max(self.now, self._device_free_at) + seconds
        self.device_seconds += seconds
        if not self.overlaps:
            self.now = self._device_free_at
        return _DeviceStep(self, self._device_free_at, StepOutput(self.sample(batch, draws)))

    def sample(self, batch: ForwardBatch, draws: Sequence[Draw]) -> list[list[int]]:
        """A test may override this with a model whose tokens depend on the batch."""
        earlier, proposed = self._accepted, batch.proposed.tolist()
        if not (earlier or proposed):
            return [[_token(draw, 0)] for draw in draws]
        self._accepted, token_ids, row = [self._verify(count) for count in proposed], [], 0
        for index, draw in enumerate(draws):
            last_id = batch.token_ids[batch.sample_rows[row]]
            shift = earlier[-1 - last_id] if earlier and last_id < 0 else 0
            count, accepted = (proposed[index], self._accepted[index]) if proposed else (0, 0)
            token_ids.append([_token(draw, shift + ahead) for ahead in range(accepted + 1)])
            row += count + 1
        return token_ids

    def _verify(self, proposed: int) -> int:
        return next((n for n in range(proposed) if self._chance.random() >= self._acceptance), proposed)

    def _schedule_turn(self, time: float, *, asleep: bool) -> None:
        self._asleep = asleep
        self._due += 1
        self._clock.at(time, self._turn, self._due)

    def _turn(self, number: int) -> None:
        if number != self._due or self.left_at is not None:
            return
        self.now = self._clock.now
        if self.engine.step():
            self._schedule_turn(self.now, asleep=False)
        else:
            wake_at = min(self.scheduler.wake_at(), self.now + ENGINE_WAKE_S)
            self._schedule_turn(max(wake_at, self.now + LEAST_SLEEP_S), asleep=True)


@dataclass(slots=True)
class _DeviceStep:
    worker: SimulatedWorker
    ends_at: float
    output: StepOutput

    def result(self) -> StepOutput:
        self.worker.now = max(self.worker.now, self.ends_at)
        return self.output


def _token(draw: Draw, ahead: int) -> int:
    return STOP_ID if draw.position + ahead == draw.sampling.seed else ANSWER_ID


def _no_processor(submit: Submit) -> NoReturn:
    raise NotImplementedError("a simulated model has no logits to process")
