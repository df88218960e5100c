"""A worker's replica."""

import asyncio
import os
from dataclasses import replace

from ray.serve.handle import DeploymentHandle

from cluster.config.settings import Settings
from cluster.model.hub import fetch_model, fetch_tokenizer
from cluster.timeouts import LEAVING_GRACE_S
from deploy.ray.devices import Devices
from deploy.ray.replicas.node import control_client, place_worker
from workers.process.driver import require_gpus
from workers.process.supervisor import Supervisor


class WorkerReplica:
    _supervisor: Supervisor | None = None

    async def __init__(  # type: ignore[misc]
        self, role: str, settings: Settings, devices: Devices, control_plane: DeploymentHandle
    ) -> None:
        placement = place_worker(role, settings, devices)
        if placement.devices[0] != "cpu":
            await asyncio.to_thread(require_gpus)
        folder = await asyncio.to_thread(fetch_model, settings.model, weights=True)
        if settings.tokenizer:
            tokenizer = await asyncio.to_thread(fetch_tokenizer, settings.tokenizer)
            settings = replace(settings, tokenizer=str(tokenizer))
        self._supervisor = Supervisor(
            role, replace(settings, model=str(folder), api_key=None), placement, control_client(control_plane)
        )
        await self._supervisor.ready()

    async def check_health(self) -> None:
        """Exits once the worker has failed or drained. Serve replaces a dead replica at once, whereas it
        would wait for this check to raise three times."""
        if self._supervisor and self._supervisor.ended.is_set():
            os._exit(1 if self._supervisor.failure else 0)

    async def __del__(self) -> None:
        """This grace period is for scaling down. If the whole cluster stops, routers end requests sooner."""
        if self._supervisor:
            await self._supervisor.stop(LEAVING_GRACE_S)
