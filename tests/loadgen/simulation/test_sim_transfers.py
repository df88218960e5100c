import pytest

from loadgen.simulation.clock import VirtualClock
from loadgen.simulation.wire import Port
from loadgen.simulation.worker import SimulatedWorker
from protos.control_pb2 import Member
from protos.rank_pb2 import Send
from tests.loadgen.simulation.costs import FlatCost
from tests.support.runner_driver import make_batch
from workers.scheduling.scheduler import Scheduler, SchedulerLimits


@pytest.fixture
def clock():
    clock = VirtualClock()
    clock.every(1, lambda: None)
    return clock


def port(clock):
    """Returns a port with staging buffers for 10 tokens, and the list of its events with their times."""
    events = []
    return Port("node", FlatCost(), 10, lambda event: events.append((clock.now, event)), clock), events


def test_a_chunk_leaves_after_the_steps_that_were_launched_before_it(clock):
    left_at = []
    scheduler = Scheduler(SchedulerLimits(8, 16, 128, 4, 32, 64))
    worker = SimulatedWorker(
        Member(), scheduler, FlatCost(on_gpu=True), clock, lambda *_: left_at.append(clock.now)
    )
    batch = make_batch([(0, 0, [1])], sample_rows=[])
    for _ in range(2):
        worker.execute([], [Send()], batch, [])
    clock.run(lambda: False, until=1)
    assert left_at == [0, 0.1]


def test_a_chunk_waits_until_the_receiver_has_stored_enough_of_the_earlier_ones(clock):
    (source, _), (target, events) = port(clock), port(clock)
    for tokens in (6, 6, 1):  # The last would fit at once, but it is behind the second on their channel.
        target.offer(source, Send(slots=range(tokens)))
    clock.at(0.5, lambda: target.take(events[0][1].received.buffer_id))
    clock.run(lambda: False, until=1)
    assert [at for at, _ in events] == pytest.approx([0.02, 0.52, 0.54])


def test_chunks_for_a_worker_that_has_left_fail(clock):
    (source, events), (target, received) = port(clock), port(clock)
    for _ in range(2):
        target.offer(source, Send(slots=range(6)))
    target.close()
    clock.run(lambda: False, until=1)
    assert ["it has left" in event.sent.failure for _, event in events] == [True, True]
    assert not received
