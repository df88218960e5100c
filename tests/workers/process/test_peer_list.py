"""How long a new worker waits for its peers, with a real control plane."""

import asyncio
import time

import pytest

from cluster import rpc
from cluster.control import server
from cluster.control.client import ControlClient
from cluster.errors import SetupError
from protos import worker_pb2_grpc
from protos.control_pb2 import Member
from protos.worker_pb2 import PeersReply
from workers.process.peer_list import PeerList


class Worker(worker_pb2_grpc.WorkerServicer):
    def __init__(self):
        self.told, self.reached, self.refusal, self.pausing = {}, set(), "", False

    def SetPeers(self, request, context):
        time.sleep(0.01)
        self.told = dict(request.addresses)
        unconnected = self.told.keys() - self.reached
        return PeersReply(unconnected=unconnected, refusal=self.refusal, pausing=self.pausing)


@pytest.fixture
def worker():
    return Worker()


@pytest.fixture
async def peers(worker, monkeypatch):
    monkeypatch.setattr(server, "SETTLING_S", 0)
    plane, rank = server.ControlPlane(), rpc.server(2)
    worker_pb2_grpc.add_WorkerServicer_to_server(worker, rank)
    member = Member(
        id="prefill-1", role="prefill", address=f"127.0.0.1:{rank.add_insecure_port('127.0.0.1:0')}"
    )
    rank.start()
    await plane.start("127.0.0.1")

    async def locate():
        return plane.address

    control = ControlClient(locate)
    loaded = Member(id="decode-loaded", role="decode", address=member.address)
    for each in (loaded, Member(id="decode-loading", role="decode"), member):
        await control.register(each)
    async with PeerList(member, control) as peers:
        yield peers
    rank.stop(None)
    await plane.stop()


async def test_it_waits_for_each_worker_of_the_other_pool_that_has_loaded(peers, worker):
    waiting = asyncio.create_task(peers.connected())
    while not worker.told:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)
    assert list(worker.told) == ["decode-loaded"] and not waiting.done()
    worker.reached.add("decode-loaded")
    await asyncio.wait_for(waiting, 5)


async def test_it_gives_up_on_a_peer_that_never_answers(peers, monkeypatch, caplog):
    monkeypatch.setattr("workers.process.peer_list.PEER_WAIT_S", 0.3)
    await peers.connected()
    assert "prefill-1 takes requests with no connection" in caplog.text


async def test_it_waits_for_as_long_as_nccl_is_connecting(peers, worker, monkeypatch):
    monkeypatch.setattr("workers.process.peer_list.PEER_WAIT_S", 1)
    worker.pausing = True
    waiting = asyncio.create_task(peers.connected())
    await asyncio.sleep(1.3)
    assert not waiting.done()
    worker.pausing = False
    await asyncio.wait_for(waiting, 5)


async def test_a_refusal_ends_the_start(peers, worker):
    worker.refusal = "it must use NCCL"
    with pytest.raises(SetupError, match="it must use NCCL"):
        await peers.connected()
