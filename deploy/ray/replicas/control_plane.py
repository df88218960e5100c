"""The control plane's replica."""

import asyncio
import os
from contextlib import suppress

from cluster.autoscaling.autoscaler import Autoscaler
from cluster.config.settings import Settings
from cluster.control.rollouts import Rollouts, first_record
from cluster.control.server import ControlPlane, Scaling
from cluster.model.pinning import model_settings, pin
from deploy.freeze_guard import FreezeGuard
from deploy.ray.devices import Devices
from deploy.ray.replicas.logs import log_with_serve
from deploy.ray.replicas.node import confine_to_node
from deploy.ray.scaling import ServeOrchestrator

# CPU workers on one machine reserve nothing from Ray, so only this limit stops a mistyped pool size.
MAX_RANKS_PER_CORE = 4


class ControlPlaneReplica:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, devices: Devices, launch: str, model_checked: bool, keeps_name: bool
    ) -> None:
        """Unless `model_checked`, it refuses a first model that workers could not load, since a pool that
        starts empty would never find out."""
        host = confine_to_node(settings.interface)
        log_with_serve("cluster")
        self._grace_s = settings.shutdown_grace_s
        orchestrator = ServeOrchestrator(settings, launch)
        record = await asyncio.to_thread(orchestrator.recall)
        if not record.HasField("rollouts"):
            declared = model_settings(settings)
            generation = await (
                asyncio.to_thread(pin, settings) if model_checked else orchestrator.check_model(declared)
            )
            record.rollouts.CopyFrom(first_record(generation, declared, keeps_name=keeps_name))
        max_ranks = max(devices.sharers, MAX_RANKS_PER_CORE * (os.cpu_count() or 1))
        autoscaler = Autoscaler(
            settings,
            on_gpu=devices.cuda,
            max_ranks=None if devices.cuda or devices.spread else max_ranks,
            record=record,
        )
        self._control_plane = ControlPlane(
            Scaling(autoscaler, orchestrator, Rollouts(settings, record.rollouts))
        )
        await self._control_plane.start(host)
        self._guard = FreezeGuard()

    async def reconfigure(self, user_config: object) -> None:
        """Serve calls this, and restarts nothing, when the deployment's `user_config` changes."""
        await self._control_plane.configure(user_config)

    async def address(self) -> str:
        return self._control_plane.address

    async def __del__(self) -> None:
        """Serve stops all deployments at once, so wait: routers and workers need this one to drain."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._control_plane.emptied(), self._grace_s + 2)
