"""Keeps one worker listed with the control plane for as long as its ranks answer."""

import asyncio
import logging
from contextlib import suppress

import grpc

from cluster import rpc
from cluster.control.client import ControlClient
from cluster.control.registry import HEARTBEAT_S, SILENCE_LIMIT_S
from cluster.errors import BatonError, NotFound, SetupError, Unavailable
from cluster.settings import Settings
from protos.control_pb2 import Member
from protos.worker_pb2 import InspectRequest, Load
from protos.worker_pb2_grpc import WorkerStub
from workers.process.ranks import Placement, RankProcesses

log = logging.getLogger(__name__)

# A router may place work on a worker until it hears of the drain, so one idle reading is not enough.
IDLE_BEATS_TO_LEAVE = 2
INSPECT_TRIES = 3


class Supervisor:
    """One life of a worker. Once `ended` is set the processes are gone, and the caller may replace it."""

    def __init__(self, role: str, settings: Settings, placement: Placement, control: ControlClient) -> None:
        self._control = control
        self._ranks = RankProcesses(role, settings, placement)
        self.member = Member(
            id=self._ranks.worker_id, role=role, state="starting", node=placement.host, pids=self._ranks.pids
        )
        self.ended = asyncio.Event()
        self.failure = ""
        self._worker: WorkerStub | None = None
        self._settled = asyncio.Event()
        self._life = asyncio.create_task(self._live())

    async def ready(self) -> None:
        await self._settled.wait()
        if self.ended.is_set():
            raise SetupError(self.failure or "the worker was stopped while it started")

    async def stop(self, grace_s: float) -> None:
        """Lets running work finish for at most `grace_s`."""
        if self._worker and grace_s:
            self.member.state = "draining"
            with suppress(TimeoutError):
                await asyncio.wait_for(self.ended.wait(), grace_s)
        if not self.ended.is_set():
            self._life.cancel()
        await self.ended.wait()

    async def _live(self) -> None:
        tasks = [asyncio.create_task(self._watch_ranks()), asyncio.create_task(self._beat_until_drained())]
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
                with suppress(Unavailable):
                    await self._control.leave(self.member.id, self.failure)
            finally:
                self.ended.set()
                self._settled.set()

    async def _watch_ranks(self) -> None:
        ranks = await self._ranks.started()
        async with rpc.aio_channel(ranks[0].address) as channel:
            self._worker = WorkerStub(channel)
            self.member.rank_addresses.extend(rank.address for rank in ranks)
            self.member.profile.CopyFrom(ranks[0].profile)
            if self.member.state == "starting":
                self.member.state = "ready"
            with suppress(Unavailable):  # The next beat tries again.
                await self._control.register(self.member)
            self._settled.set()
            raise Unavailable(await self._ranks.ended())

    async def _beat_until_drained(self) -> None:
        idle_beats = 0
        while idle_beats < IDLE_BEATS_TO_LEAVE:
            load = await self._inspect()
            with suppress(Unavailable):  # Routers go on with their last view meanwhile.
                await self._beat(load)
            busy = load and (load.waiting or load.running or load.open_transfers)
            idle_beats = idle_beats + 1 if self.member.state == "draining" and not busy else 0
            await asyncio.sleep(HEARTBEAT_S)

    async def _beat(self, load: Load | None) -> None:
        try:
            listed_state = await self._control.heartbeat(self.member.id, load)
        except NotFound:
            listed_state = ""
        if listed_state == "draining":
            self.member.state = "draining"
        elif listed_state != self.member.state:
            await self._control.register(self.member)

    async def _inspect(self) -> Load | None:
        if self._worker is None:
            return None
        # Several short tries, since one long one would also run out while the whole machine is paused.
        for _ in range(INSPECT_TRIES):
            with suppress(grpc.RpcError):
                load: Load = await self._worker.Inspect(
                    InspectRequest(), timeout=SILENCE_LIMIT_S / INSPECT_TRIES, wait_for_ready=True
                )
                load.resident_memory_bytes, load.open_files = self._ranks.usage()
                return load
        raise Unavailable(f"rank 0 did not answer for {SILENCE_LIMIT_S:.0f} s")
