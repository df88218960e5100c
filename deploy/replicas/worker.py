"""A worker's replica."""

import asyncio
from dataclasses import replace

import ray
from ray.serve.handle import DeploymentHandle

from cluster.errors import Unavailable
from cluster.hub import fetch_model
from cluster.settings import Settings
from deploy.devices import Devices
from deploy.replicas.node import SHUTDOWN_GRACE_S, confine_to_node, control_client
from workers.process.ranks import Placement
from workers.process.supervisor import Supervisor


class WorkerReplica:
    _supervisor: Supervisor | None = None

    async def __init__(  # type: ignore[misc]
        self, role: str, settings: Settings, devices: Devices, control_plane: DeploymentHandle
    ) -> None:
        folder = await asyncio.to_thread(fetch_model, settings.model, weights=True)
        placement = Placement(
            host=confine_to_node(),
            devices=devices.assigned(ray.get_gpu_ids(), settings.tp_of(role)),
            sharers=devices.sharers,
        )
        self._supervisor = Supervisor(
            role, replace(settings, model=str(folder), api_key=None), placement, control_client(control_plane)
        )
        await self._supervisor.ready()

    async def check_health(self) -> None:
        """Serve replaces the replica once this fails, which is also how a drained worker is replaced."""
        if self._supervisor and self._supervisor.ended.is_set():
            raise Unavailable(self._supervisor.failure or "drained")

    async def __del__(self) -> None:
        if self._supervisor:
            await self._supervisor.stop(SHUTDOWN_GRACE_S + 1)
