"""Keeps one worker listed with the control plane for as long as its ranks work.

Its tasks run side by side, so that none waits for another's peer: one waits for a rank to end, one reads the
engine's load, one sends heartbeats, one feeds the watchdog, and one tells the worker who its peers are. The
first to end ends the worker.
"""

import asyncio
import logging
from contextlib import suppress

import grpc

from cluster import rpc
from cluster.config.settings import Settings
from cluster.control.client import ControlClient
from cluster.errors import BatonError, NotFound, SetupError, Unavailable
from cluster.members import new_member
from cluster.timeouts import HEARTBEAT_S, WATCHDOG_SAMPLE_S
from protos.control_pb2 import Member
from protos.worker_pb2 import InspectRequest, Load
from protos.worker_pb2_grpc import WorkerStub
from workers.process import watchdog
from workers.process.peer_list import PeerList
from workers.process.ranks import Placement, RankProcesses

log = logging.getLogger(__name__)

# A router may place work on a worker until it hears of the drain, so one idle reading is not enough.
IDLE_READINGS_TO_LEAVE = 2


class Supervisor:
    """Runs one worker from start to end. Once `ended` is set, its processes are gone.

    `assigned` has its id and generation, if the control plane has already listed it.
    """

    def __init__(
        self,
        role: str,
        settings: Settings,
        placement: Placement,
        control: ControlClient,
        assigned: Member | None = None,
    ) -> None:
        assigned = assigned or Member()
        self._control = control
        self._ranks = RankProcesses(role, settings, placement, assigned.id)
        self._timeouts = watchdog.ON_CPU if placement.devices[0] == "cpu" else watchdog.ON_GPU
        self.member = new_member(role, placement.host, self._ranks.worker_id)
        self.member.MergeFrom(Member(pids=self._ranks.pids, generation=assigned.generation))
        self.ended = asyncio.Event()
        self.failure = ""
        self._load: Load | None = None
        self._loaded = asyncio.Event()
        self._fresh_load = asyncio.Event()
        self._settled = asyncio.Event()
        self._life = asyncio.create_task(self._live())

    async def ready(self) -> None:
        await self._settled.wait()
        if self.ended.is_set():
            raise SetupError(self.failure or "the worker was stopped while it started")

    async def stop(self, grace_s: float) -> None:
        """Lets running work finish for at most `grace_s`."""
        if self._loaded.is_set() and grace_s:
            self.member.state = "draining"
            with suppress(TimeoutError):
                await asyncio.wait_for(self.ended.wait(), grace_s)
        if not self.ended.is_set():
            self._life.cancel()
        await self.ended.wait()

    async def _live(self) -> None:
        duties = (
            self._await_ranks(),
            self._inspect_until_drained(),
            self._keep_listed(),
            self._keep_watch(),
            self._keep_connected(),
        )
        tasks = [asyncio.create_task(duty) for duty in duties]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except BatonError as error:
            self.failure = str(error)
            log.error("%s ended: %s", self.member.id, error)
        finally:
            for task in tasks:
                task.cancel()
            self._ranks.kill()
            try:
                with suppress(BatonError):
                    await self._control.deregister(self.member.id, self.failure)
            finally:
                self.ended.set()
                self._settled.set()

    async def _await_ranks(self) -> None:
        ranks = await self._ranks.started()
        self.member.address = ranks[0].address
        self.member.profile.CopyFrom(ranks[0].profile)
        self._loaded.set()
        raise Unavailable(await self._ranks.ended())

    async def _keep_connected(self) -> None:
        """The worker is listed with its address first, so that its peers connect before it takes requests."""
        await self._loaded.wait()
        await self._register()
        async with PeerList(self.member, self._control) as peers:
            await peers.connected()
            if self.member.state == "starting":
                self.member.state = "ready"
            await self._register()
            self._settled.set()
            await peers.keep()

    async def _register(self) -> None:
        with suppress(Unavailable):  # The next beat tries again.
            await self._control.register(self.member)

    async def _inspect_until_drained(self) -> None:
        await self._loaded.wait()
        idle_readings = 0
        async with rpc.aio_channel(self.member.address) as channel:
            worker = WorkerStub(channel)
            while idle_readings < IDLE_READINGS_TO_LEAVE:
                with suppress(grpc.RpcError):  # This has no deadline, since the watchdog judges silence.
                    load: Load = await worker.Inspect(InspectRequest(), wait_for_ready=True)
                    load.resident_memory_bytes, load.open_files = self._ranks.usage()
                    self._load = load
                    self._fresh_load.set()
                    busy = load.waiting or load.running or load.open_transfers
                    idle_readings = idle_readings + 1 if self.member.state == "draining" and not busy else 0
                await asyncio.sleep(HEARTBEAT_S)

    async def _keep_listed(self) -> None:
        """Ends the worker if it is drained before it has loaded, since it has no request to finish."""
        await self._register()
        while self._loaded.is_set() or self.member.state != "draining":
            self._fresh_load.clear()
            with suppress(Unavailable):  # Routers go on with their last view meanwhile.
                await self._beat()
            with suppress(TimeoutError):
                async with asyncio.timeout(2 * HEARTBEAT_S):
                    await self._fresh_load.wait()

    async def _beat(self) -> None:
        try:
            listed = await self._control.heartbeat(self.member.id, self._load)
            listed_state, self.member.role = listed.state, listed.role
        except NotFound:
            listed_state = ""
        if listed_state == "draining":
            self.member.state = "draining"
        elif listed_state != self.member.state:
            await self._control.register(self.member)

    async def _keep_watch(self) -> None:
        monitor = watchdog.Watchdog(len(self.member.pids), self._timeouts)
        while True:
            await asyncio.sleep(WATCHDOG_SAMPLE_S)
            vitals = [watchdog.read_vitals(pid, thorough=monitor.suspicious) for pid in self.member.pids]
            monitor.check((self._load or Load()).turns if self._loaded.is_set() else None, vitals)
