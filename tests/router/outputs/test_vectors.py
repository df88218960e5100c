"""Calls with many inputs, over the real dispatcher and a scripted worker."""

import asyncio
import struct

import pytest

from cluster.errors import InvalidRequest, Overloaded
from cluster.requests import TokenRequest
from protos.worker_pb2 import Failure
from router.inputs.caller import begin_call
from router.outputs.vectors import BYTES_A_KEY, VectorCollector
from tests.router.dispatch.scripted import scripted_cluster

MAX_QUEUE = 8


class Rig:
    def __init__(self, workers=1):
        names = [f"prefill-{number}" for number in range(workers)]
        self.dispatcher, self.workers = scripted_cluster(*names, task="embed", max_queue=MAX_QUEUE)
        self._collector = VectorCollector(self.dispatcher, MAX_QUEUE, 1)

    async def call(self, numbers, key="", size=1):
        """Each input is one token, and its vector will be that token's number."""
        asks = [TokenRequest([number], 1) for number in numbers]
        begin_call(None, None, None).key = key
        task = asyncio.create_task(self._collector.collect(asks, size, "model"))
        await self.settle()
        return task

    async def settle(self):
        for _ in range(20):
            await asyncio.sleep(0)

    def open(self, worker=0):
        sent = self.workers[worker].sent
        return [each for each in sent.submits if each.attempt_id not in {*sent.cancels}]

    async def answer(self, worker=0):
        vectors = {each.attempt_id: struct.pack("<f", each.token_ids[0]) for each in self.open(worker)}
        self.workers[worker].report(vectors=vectors)
        await self.settle()


async def test_a_call_larger_than_the_queue_leaves_room_and_takes_turns():
    rig = Rig()
    large, small = await rig.call(range(100)), await rig.call(range(200, 206))
    for _ in range(4):
        assert len(rig.open()) <= MAX_QUEUE // 2 + 2
        await rig.answer()
    assert small.result().rows[:, 0].tolist() == list(range(200, 206))
    while not large.done():
        await rig.answer()
    assert large.result().rows[:, 0].tolist() == list(range(100))
    assert large.result().usage.prompt_tokens == 100


async def test_a_full_queue_refuses_new_calls_but_not_the_rest_of_an_accepted_one():
    rig = Rig()
    large = await rig.call(range(20))
    singles = [await rig.call([50]) for _ in range(4)]
    assert isinstance(singles.pop().exception(), Overloaded)
    while not large.done():
        await rig.answer()
    assert len(large.result().rows) == 20 and all(each.result() for each in singles)


@pytest.mark.parametrize("ending", ["cancel", "failure"])
async def test_a_call_that_ends_early_stops_its_inputs_and_frees_their_places(ending):
    rig = Rig()
    for _ in range(3):
        call = await rig.call(range(20))
        assert len(rig.open()) == 1 + MAX_QUEUE // 2
        if ending == "cancel":
            call.cancel()
        else:
            rig.workers[0].report(failures=[Failure(attempt_id=rig.open()[2].attempt_id, invalid=True)])
        await rig.settle()
        assert call.cancelled() or isinstance(call.exception(), InvalidRequest)
        assert not rig.open() and not rig.dispatcher.has_requests


async def test_a_lost_workers_inputs_go_to_the_other():
    rig = Rig(workers=2)
    call = await rig.call(range(10))
    assert rig.open(0) and rig.open(1)
    rig.workers[0].lose()
    while not call.done():
        await rig.answer(1)
    assert call.result().rows[:, 0].tolist() == list(range(10))


async def test_a_key_with_many_calls_gets_no_more_places_than_a_key_with_one():
    rig = Rig()
    calls = [await rig.call([1] * 100, "many") for _ in range(3)] + [await rig.call([2] * 100, "one")]
    for _ in range(5):
        await rig.answer()
        assert sorted(each.token_ids[0] for each in rig.open()) == [1, 1, 2, 2]
    for call in calls:
        call.cancel()


async def test_a_key_whose_calls_hold_too_much_memory_is_refused_alone():
    rig, size = Rig(), BYTES_A_KEY // 4 // 3
    held, refused, other = [await rig.call([1, 1], key, size) for key in ("a", "a", "b")]
    assert isinstance(refused.exception(), Overloaded) and not other.done()
    held.cancel()
    await rig.settle()
    again = await rig.call([1, 1], "a", size)
    assert not again.done()
    again.cancel()
    other.cancel()
