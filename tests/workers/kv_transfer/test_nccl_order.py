"""Baton must not deadlock even if each GPU ran its NCCL operations one at a time, in launch order."""

import itertools
import random
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.workers.kv_transfer.rig import Deadlock, Rig
from workers.kv_transfer.channel import NcclChannel
from workers.kv_transfer.peers import Peers

# The TPs of two prefill workers, and of two decode workers.
SHAPES = {
    "tp2": ([2, 2], [2, 2]),
    "wider-prefill": ([4, 2], [2, 1]),
    "wider-decode": ([1, 2], [2, 4]),
    "crossing": ([3, 2], [2, 3]),
}
REQUESTS = 12
LISTEN = Peers._listen


@pytest.fixture(autouse=True)
def no_stores(monkeypatch):
    """`FifoGpus` needs only a name for each connection."""
    ports = itertools.count(1)
    monkeypatch.setattr(
        "workers.kv_transfer.receiver.host_store", lambda *_: SimpleNamespace(port=next(ports))
    )


def delay_messages(monkeypatch, seconds_for):
    def late(message):
        time.sleep(seconds_for(message))
        return message

    monkeypatch.setattr(Peers, "_listen", lambda peers, to, messages: LISTEN(peers, to, map(late, messages)))


def run(monkeypatch, shape, seed):
    """Serves requests among cancels. In half of the runs a worker dies, and another joins under load."""
    chance, network = random.Random(seed), random.Random(seed)
    delay_messages(monkeypatch, lambda _: network.uniform(0, 0.01) * (network.random() < 0.3))
    # There is room for a newcomer's channels even while those of a dead worker are still open.
    with Rig(monkeypatch, seed, kv_heads=chance.choice([2, 4]), channels=16) as rig:
        for role, tps in zip(("prefill", "decode"), SHAPES[shape], strict=True):
            for tp in tps:
                rig.add(role, tp)
        if chance.random() < 0.7:
            rig.connect()
        death_at, victim = chance.randrange(2 * REQUESTS), chance.choice(rig.workers)
        for number in range(REQUESTS):
            pair = chance.choice(rig.alive("prefill")), chance.choice(rig.alive("decode"))
            rig.open(*pair, prompt_tokens=chance.randint(1, 40), max_tokens=chance.randint(2, 8))
            for _ in range(chance.randrange(6)):
                rig.pump(0.001)
            if chance.random() < 0.2:
                rig.cancel(chance.choice(rig.requests[-3:]))
            if number == death_at:
                rig.kill(victim)
                rig.add(victim.id.partition("-")[0], len(victim.runners))
        rig.settle()
        # The GPUs see no cycle if it passes through an operation that a blocked thread has yet to launch.
        if stalled := [request.failure for request in rig.requests if "did not end" in request.failure]:
            raise Deadlock(stalled)
        assert {request.failure for request in rig.requests} <= {"", "it was cancelled", "its worker died"}
        assert {transport for worker in rig.alive() for transport in worker.transports().values()} == {"nccl"}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 203), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_transfers_and_all_reduces_never_deadlock(monkeypatch, shape, seeds):
    for seed in seeds:
        print("seed", seed)
        run(monkeypatch, shape, seed)


def run_flexible(monkeypatch, seed):
    """Every worker sends to every later one at once, which is the most that switches of role can bring."""
    chance, network = random.Random(seed), random.Random(seed)
    delay_messages(monkeypatch, lambda _: network.uniform(0, 0.01) * (network.random() < 0.3))
    with Rig(monkeypatch, seed) as rig:
        tp = chance.choice([1, 2])
        workers = [rig.add("workers", tp) for _ in range(4)]
        for number in range(2 * REQUESTS):
            pair = sorted(chance.sample(workers, 2), key=lambda worker: worker.id)
            rig.open(*pair, prompt_tokens=chance.randint(1, 40), max_tokens=chance.randint(2, 8))
            for _ in range(chance.randrange(4) if number < REQUESTS else 0):
                rig.pump(0.001)
        rig.settle()
        if failures := [request.failure for request in rig.requests if request.failure]:
            raise Deadlock(failures)
        assert {transport for worker in workers for transport in worker.transports().values()} == {"nccl"}


@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 204), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_workers_that_both_send_and_receive_never_deadlock(monkeypatch, seeds):
    for seed in seeds:
        print("seed", seed)
        run_flexible(monkeypatch, seed)


@pytest.mark.long
def test_a_round_that_starts_behind_a_receive_does_deadlock(monkeypatch):
    monkeypatch.setattr(Peers, "_over_nccl", lambda side: [each for each in side._connections if each.nccl])
    with pytest.raises(Deadlock):
        for seed in range(200):
            run_flexible(monkeypatch, seed)


def test_launching_transfers_on_threads_of_their_own_does_deadlock(monkeypatch):
    """Baton 0.1.0 did that."""

    def start(channel, heads, ended):
        channel._thread.submit(channel._run, lambda: channel._wait(channel._launch(heads())), ended)

    monkeypatch.setattr(NcclChannel, "_start", start)
    with pytest.raises(Deadlock):
        for seed in range(200):
            run(monkeypatch, "tp2", seed)


@pytest.mark.parametrize("sorts", [True, False])
def test_sends_that_cross_end_only_because_a_round_is_sorted(monkeypatch, sorts):
    """Each prefill worker has a shorter chunk for another decode worker, which hears of that chunk last."""
    delay_messages(monkeypatch, lambda message: 0.3 * (message.chunk.token_count == 3))
    if not sorts:
        monkeypatch.setattr("workers.kv_transfer.sender.sorted", lambda items, **_: items, raising=False)
    with Rig(monkeypatch) as rig:
        prefills, decodes = ([rig.add(role) for _ in range(2)] for role in ("prefill", "decode"))
        rig.connect()
        for prefill, order in zip(prefills, (decodes, decodes[::-1]), strict=True):
            prefill.unpaused.clear()
            for decode, tokens in zip(order, (3, 4), strict=True):
                rig.open(prefill, decode, prompt_tokens=tokens)
        rig.run_until(lambda: all(request.reserved for request in rig.requests))
        for prefill in prefills:
            prefill.unpaused.set()
        with nullcontext() if sorts else pytest.raises(Deadlock):
            rig.settle()
        assert all(request.answered for request in rig.requests) == sorts


def test_streams_go_on_while_a_transfer_is_stalled(monkeypatch):
    with Rig(monkeypatch) as rig:
        prefill, decode = rig.add("prefill", 2), rig.add("decode", 2)
        stream = rig.open(prefill, decode, max_tokens=400)
        rig.run_until(lambda: len(stream.tokens) > 1)
        rig.gpus.hold_transfers(True)
        stalled = rig.open(prefill, decode)
        rig.run_until(lambda: decode.order._awaited and stalled.tokens)
        steps = len(decode.runners[0].sampled)
        rig.run_until(lambda: len(decode.runners[0].sampled) > steps + 20)
        assert len(stalled.tokens) == 1
        rig.cancel(stream)
        rig.gpus.hold_transfers(False)
        rig.settle()
        assert stalled.answered
