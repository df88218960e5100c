"""A worker's place in its pool, from before it knows which generation to load until its supervisor runs."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

from cluster.config.settings import Settings
from cluster.control.client import RETRY_S, ControlClient
from cluster.errors import BatonError, SetupError, Unavailable
from cluster.members import new_member
from cluster.model.pinning import fetch_generation
from cluster.timeouts import HEARTBEAT_S
from protos.control_pb2 import Assignment, Member, ModelGeneration
from workers.process.driver import require_gpus
from workers.process.ranks import Placement
from workers.process.supervisor import Supervisor

log = logging.getLogger(__name__)


class WorkerSlot:
    def __init__(self, role: str, settings: Settings, placement: Placement, control: ControlClient) -> None:
        self.supervisor: Supervisor | None = None  # Set once its worker is ready.
        self._role, self._placement, self._control = role, placement, control
        self._settings = replace(settings, api_key=None, api_keys=())
        self._starting: Supervisor | None = None
        self._stopped = False

    async def start(self) -> None:
        """Raises `SetupError` if the serving generation cannot start. If another cannot, or if the worker is
        drained before it is ready, this slot asks again what to load."""
        while not self.supervisor:
            member = new_member(self._role, self._placement.host)
            assignment = await self._assignment(member)
            member.generation = assignment.generation.id
            try:
                await self._launch(member, assignment.generation)
            except SetupError as error:
                if assignment.serving or self._stopped:
                    raise
                log.warning("%s could not start %s: %s", member.id, assignment.generation.name, error)
                await asyncio.sleep(RETRY_S)

    async def stop(self, grace_s: float) -> None:
        self._stopped = True
        if self._starting:
            await self._starting.stop(grace_s)

    async def _assignment(self, member: Member) -> Assignment:
        while not self._stopped:
            with suppress(Unavailable):
                return await self._control.assign(member)
            await asyncio.sleep(RETRY_S)
        raise SetupError("the worker was stopped while it started")

    async def _launch(self, member: Member, generation: ModelGeneration) -> None:
        fetching = asyncio.create_task(asyncio.to_thread(self._fetch, generation))
        while not (await asyncio.wait([fetching], timeout=HEARTBEAT_S))[0]:
            with suppress(Unavailable):  # A download may take far longer than a member may stay silent.
                if await self._control.register(member) == "draining":
                    await self._control.deregister(member.id, "")
                    fetching.cancel()  # Its thread cannot be stopped, but holds no device.
                    return
        try:
            settings = fetching.result()
        except BatonError as error:
            with suppress(Unavailable):
                await self._control.deregister(member.id, str(error))
            raise
        self._starting = Supervisor(self._role, settings, self._placement, self._control, member)
        try:
            await self._starting.ready()
        except SetupError:
            if self._starting.member.state != "draining":
                raise
        else:
            self.supervisor = self._starting

    def _fetch(self, generation: ModelGeneration) -> Settings:
        if self._placement.devices[0] != "cpu":
            require_gpus()
        return fetch_generation(self._settings, generation, weights=True)
