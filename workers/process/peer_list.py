"""Tells a worker whom it may exchange KV with, so that it connects to them ahead of any request."""

import asyncio
import logging
import math
from contextlib import suppress
from typing import Self

import grpc

from cluster import rpc
from cluster.control.client import ControlClient
from cluster.errors import SetupError
from cluster.members import sends_to
from cluster.timeouts import PEER_WAIT_S, TEND_EVERY_S
from protos.control_pb2 import Member, Membership
from protos.worker_pb2 import PeersReply, PeersRequest
from protos.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)


class PeerList:
    """Follows the cluster's membership while it is entered. A colocated worker has no peers."""

    def __init__(self, member: Member, control: ControlClient) -> None:
        self._member = member
        self._control = control
        self._peers = PeersRequest()
        self._listed = asyncio.Event()
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._channel = rpc.aio_channel(self._member.address)
        self._watch = asyncio.create_task(self._control.watch(self._update))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._watch.cancel()
        await self._channel.close()

    async def connected(self) -> None:
        """Waits until every peer has a connection, but not for ever, since one may be frozen."""
        if self._member.role == "colocated":
            return
        missing, fewest = "the control plane", math.inf
        try:
            async with asyncio.timeout(PEER_WAIT_S) as patience:
                # Of two workers that start together, the one that was listed last sees the other.
                await self._listed.wait()
                while missing:
                    reply = await self._tell()
                    if reply.refusal:
                        raise SetupError(reply.refusal)
                    missing = ", ".join(reply.unconnected)
                    if reply.pausing or len(reply.unconnected) < fewest:  # NCCL connects one peer at a time.
                        patience.reschedule(asyncio.get_running_loop().time() + PEER_WAIT_S)
                    fewest = min(fewest, len(reply.unconnected))
        except TimeoutError:
            log.warning("%s takes requests with no connection to %s yet", self._member.id, missing)

    async def keep(self) -> None:
        """Runs until cancelled. Each call also lets the worker redial, and close what is idle."""
        while True:
            self._changed.clear()
            if self._listed.is_set():
                await self._tell()
            with suppress(TimeoutError):
                async with asyncio.timeout(TEND_EVERY_S):
                    await self._changed.wait()

    def _update(self, membership: Membership) -> None:
        own = self._member
        loaded = [m for m in membership.members if m.address and m.generation == own.generation]
        if own.role != "colocated":
            peers = [m for m in loaded if sends_to(own, m) or sends_to(m, own)]
            self._peers = PeersRequest(addresses={peer.id: peer.address for peer in peers})
            self._changed.set()
            if any(member.id == own.id for member in loaded):
                self._listed.set()

    async def _tell(self) -> PeersReply:
        try:
            return await WorkerStub(self._channel).SetPeers(self._peers, wait_for_ready=True)
        except grpc.RpcError:  # If the worker has gone, the supervisor is about to end this task.
            await asyncio.sleep(TEND_EVERY_S)
            return PeersReply(unconnected=self._peers.addresses)
