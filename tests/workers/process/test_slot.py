"""A slot and its supervisor with a real control plane, and with a download or a load that never ends."""

import asyncio
import os
import threading

import pytest

from cluster.config.settings import Settings
from cluster.control.client import ControlClient
from cluster.control.server import ControlPlane
from workers.process import slot, supervisor
from workers.process.ranks import Placement


class EndlessLoad:
    def __init__(self, role, settings, placement, worker_id):
        self.worker_id, self.pids = worker_id, [os.getpid()]

    async def started(self):
        await asyncio.Event().wait()

    def kill(self):
        pass


@pytest.mark.parametrize("stage", ["download", "load"])
async def test_a_worker_that_is_drained_while_it_starts_gives_up_its_place_at_once(monkeypatch, stage):
    downloaded = threading.Event()
    if stage == "load":
        downloaded.set()
    monkeypatch.setattr(slot, "fetch_generation", lambda settings, *_, **__: downloaded.wait() and settings)
    monkeypatch.setattr(supervisor, "RankProcesses", EndlessLoad)
    for module in (slot, supervisor):
        monkeypatch.setattr(module, "HEARTBEAT_S", 0.01)
    plane = ControlPlane()
    await plane.start("127.0.0.1")
    control = ControlClient(lambda: asyncio.sleep(0, plane.address))

    async def listed_besides(known):
        while not (ids := {member.id for member in (await control.status()).members}) - known:
            await asyncio.sleep(0.01)
        return ids

    place = slot.WorkerSlot("colocated", Settings(), Placement("127.0.0.1", ["cpu"], 1), control)
    starting = asyncio.create_task(place.start())
    try:
        async with asyncio.timeout(10):
            (first,) = await listed_besides(set())
            await control.drain(first)
            assert first not in await listed_besides({first})
        assert not starting.done() and not (await control.status()).failures
    finally:
        starting.cancel()
        downloaded.set()
        await place.stop(0)
        await plane.stop()
