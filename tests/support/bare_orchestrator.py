"""Ray Serve's part in a `Bare` cluster that has rollouts: it keeps each pool at the control plane's size."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from cluster.autoscaling.autoscaler import replicas_in
from cluster.errors import SetupError
from cluster.model.pinning import pin, with_model_settings
from protos.control_pb2 import ScalingRecord
from workers.process.slot import WorkerSlot


class BareOrchestrator:
    """At most `places` workers run at once. Like Serve, it shrinks a pool by a replica that has not started,
    or else by the newest."""

    def __init__(self, settings, placement, control, places):
        self.record = ScalingRecord()
        self._settings, self._placement, self._control = settings, placement, control
        self._places = asyncio.Semaphore(places)
        self._pools = {role: {} for role in settings.bounds}  # Each replica's task, and its slot once placed.

    async def apply(self, record):
        self.record = record
        for role, count in replicas_in(record).items():
            pool = self._pools[role]
            while len(pool) > count:
                task = min(reversed(pool), key=lambda task, pool=pool: _progress(pool[task]))
                del pool[task]
                task.cancel()
            while len(pool) < count:
                pool[asyncio.create_task(self._replica(role))] = None

    async def why_unplaced(self, role):
        return "every place is taken" if await self.lacks_room(role) else ""

    async def lacks_room(self, role):
        return self._places.locked() and None in self._pools[role].values()

    async def check_model(self, settings_json):
        return await asyncio.to_thread(pin, with_model_settings(self._settings, settings_json))

    async def _replica(self, role):
        pool, task = self._pools[role], asyncio.current_task()
        async with self._places:
            placement = replace(self._placement, devices=["cpu"] * self._settings.tp_of(role))
            slot = pool[task] = WorkerSlot(role, self._settings, placement, self._control())
            try:
                with suppress(SetupError):
                    await slot.start()
                    await slot.supervisor.ended.wait()
                await asyncio.sleep(0.2)  # Serve too takes a moment to notice.
            finally:
                await slot.stop(grace_s=5)
        if pool.pop(task, None):
            pool[asyncio.create_task(self._replica(role))] = None


def _progress(slot):
    return 0 if slot is None else 1 + bool(slot.supervisor)
