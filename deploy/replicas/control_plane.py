"""The control plane's replica."""

import asyncio
from contextlib import suppress

from cluster.control.server import ControlPlane
from deploy.replicas.node import SHUTDOWN_GRACE_S, confine_to_node


class ControlPlaneReplica:
    async def __init__(self) -> None:  # type: ignore[misc]
        self._control_plane = ControlPlane()
        await self._control_plane.start(confine_to_node())

    async def address(self) -> str:
        return self._control_plane.address

    async def __del__(self) -> None:
        """Serve stops every deployment at once, and the others need this one while they drain."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._control_plane.emptied(), SHUTDOWN_GRACE_S + 2)
