"""The control plane's replica."""

import asyncio
import os
from contextlib import suppress

from cluster.autoscaling.autoscaler import Autoscaler
from cluster.config.settings import Settings
from cluster.control.server import ControlPlane, Scaling
from cluster.timeouts import SHUTDOWN_GRACE_S
from deploy.ray.devices import Devices
from deploy.ray.replicas.logs import log_with_serve
from deploy.ray.replicas.node import confine_to_node
from deploy.ray.scaling import ServeOrchestrator

# CPU workers on one machine reserve nothing from Ray, so only this limit stops a mistyped pool size.
MAX_RANKS_PER_CORE = 4


class ControlPlaneReplica:
    async def __init__(self, settings: Settings, devices: Devices, launch: str) -> None:  # type: ignore[misc]
        host = confine_to_node(settings.interface)
        log_with_serve("cluster")
        orchestrator = ServeOrchestrator(launch)
        max_ranks = max(devices.sharers, MAX_RANKS_PER_CORE * (os.cpu_count() or 1))
        autoscaler = Autoscaler(
            settings,
            on_gpu=devices.cuda,
            max_ranks=None if devices.cuda or devices.spread else max_ranks,
            record=await asyncio.to_thread(orchestrator.recall),
        )
        self._control_plane = ControlPlane(Scaling(autoscaler, orchestrator))
        await self._control_plane.start(host)

    async def reconfigure(self, user_config: object) -> None:
        """Serve calls this, and restarts nothing, when the deployment's `user_config` changes."""
        await self._control_plane.configure(user_config)

    async def address(self) -> str:
        return self._control_plane.address

    async def __del__(self) -> None:
        """Serve stops all deployments at once, so wait: routers and workers need this one to drain."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._control_plane.emptied(), SHUTDOWN_GRACE_S + 2)
