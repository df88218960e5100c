"""A worker's replica."""

import os

from ray.serve.handle import DeploymentHandle

from cluster.config.settings import Settings
from deploy.freeze_guard import FreezeGuard
from deploy.ray.devices import Devices
from deploy.ray.replicas.node import control_client, place_worker
from deploy.ray.scaling import leaving_grace_s
from workers.process.slot import WorkerSlot


class WorkerReplica:
    _slot: WorkerSlot | None = None

    async def __init__(  # type: ignore[misc]
        self, role: str, settings: Settings, devices: Devices, control_plane: DeploymentHandle
    ) -> None:
        placement = place_worker(role, settings, devices)
        self._grace_s = leaving_grace_s(settings)
        self._slot = WorkerSlot(role, settings, placement, control_client(control_plane))
        await self._slot.start()
        self._guard = FreezeGuard()

    async def check_health(self) -> None:
        """Exits once the worker has failed or drained. Serve replaces a dead replica at once, whereas it
        would wait for this check to raise three times."""
        supervisor = self._slot and self._slot.supervisor
        if supervisor and supervisor.ended.is_set():
            os._exit(1 if supervisor.failure else 0)

    async def __del__(self) -> None:
        """This grace period is for scaling down. If the cluster stops, routers may end requests sooner."""
        if self._slot:
            await self._slot.stop(self._grace_s)
