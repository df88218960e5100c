"""A KV transfer channel between two processes, over NCCL even on one GPU."""

import multiprocessing
import os
import queue
import threading
from unittest.mock import patch

import pytest
import torch

from cluster import rpc
from cluster.config.settings import Settings
from cluster.model.memory import MIB
from cluster.model.transfer_budget import CHANNEL_BYTES, MIN_NCCL_CHANNELS
from cluster.timeouts import TRANSFER_TIMEOUT_S
from loadgen.bench.engine.shapes import SHAPES, TINY
from protos.rank_pb2 import Transfer
from tests.gpu.devices import DEVICE, ON_GPU, devices_for, expect_nccl, free_bytes, nccl_environment
from workers.kv_cache.staging import StagingBuffer
from workers.kv_transfer.channel import HostChannel, NcclChannel
from workers.kv_transfer.endpoint import Endpoint
from workers.models.loader import size_worker
from workers.process.groups import host_store, join_store
from workers.process.ranks import Placement, rank_environment

pytestmark = pytest.mark.gpu

HOST = "127.0.0.1"
SHAPE = SHAPES["8b"] if ON_GPU else TINY
DEVICES = devices_for(2)
TRANSPORT = "nccl" if ON_GPU else "host"
CHUNKS = [(0, 256), (256, 1), (257, 37)]  # Each has an offset and a number of tokens.
TOKENS = sum(CHUNKS[-1])


class End:
    def __init__(self, device, *, sends):
        self.staging = StagingBuffer(size_worker(SHAPE.spec, 1, "bfloat16")[0].cache, TOKENS, device)
        self.endpoint = Endpoint("check", sends, 0, 1, HOST, SHAPE.spec, self.staging)
        self.channels, self.connect_mib = [], []
        self.ended = queue.SimpleQueue()
        self.kv = self.staging.chunk(0, TOKENS)
        self.kv.copy_(random_kv(self.kv.shape) * sends)

    def connect_and_transfer(self, ports):
        """Makes a channel for each port, and uses the last. `connect_mib` has what each took of the card."""
        for port in ports:
            free = free_bytes()
            self.channel = (NcclChannel if ON_GPU else HostChannel)(self.endpoint, *self.endpoint.routes(1))
            self.channel.connect(rpc.address(HOST, port), self.ended.put)
            assert self.failure() == ""
            self.channels.append(self.channel)
            self.connect_mib.append((free - free_bytes()) / MIB / DEVICES.count(DEVICES[0]))
        for offset, tokens in CHUNKS:
            self.channel.transfer(Transfer(offset=offset, token_count=tokens), self.ended.put)
        assert [self.failure() for _ in CHUNKS] == [""] * len(CHUNKS)

    def failure(self):
        return self.ended.get(timeout=2 * TRANSFER_TIMEOUT_S)


def random_kv(shape):
    """Both processes make the same."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def send_and_wait_to_be_killed(device, ports, environment):
    os.environ.update(environment)
    if ON_GPU:
        torch.cuda.set_device(device)
    end = End(device, sends=True)
    join_store(HOST, ports[0], TRANSFER_TIMEOUT_S).set("started", "")
    end.connect_and_transfer(ports)
    threading.Event().wait()


@pytest.fixture(scope="module")
def ends():
    """The sender's process, and the receiver."""
    environment = rank_environment(Settings(), Placement(HOST, DEVICES, 2)) | nccl_environment(DEVICES)
    with patch.dict(os.environ, environment):
        stores = [host_store(HOST, 3 * TRANSFER_TIMEOUT_S) for _ in range(2)]
        ports = [store.port for store in stores]
        sender = multiprocessing.get_context("spawn").Process(
            target=send_and_wait_to_be_killed,
            args=(torch.device(DEVICES[1]), ports, nccl_environment(DEVICES)),
            daemon=True,
        )
        sender.start()
        receiver = End(DEVICE, sends=False)
        stores[0].wait(["started"])
        receiver.connect_and_transfer(ports)
        yield sender, receiver
        sender.kill()


def test_kv_arrives_unchanged(ends, record_property):
    kv = ends[1].kv
    values = {"devices": " ".join(DEVICES), "bytes": kv.nbytes}
    record_property("KV arrives unchanged", expect_nccl(TRANSPORT) | values)
    assert torch.equal(kv.cpu(), random_kv(kv.shape))


def test_a_channel_fits_the_memory_that_is_set_aside_for_it(ends, record_property):
    """The first channel also loads NCCL. It may use the room of channels that few clusters ever make."""
    first, second = ends[1].connect_mib
    values = {"first_mib": first, "second_mib": second, "budget_mib": CHANNEL_BYTES / MIB}
    record_property("a channel's memory", expect_nccl(TRANSPORT) | values)
    assert second <= CHANNEL_BYTES / MIB and first <= MIN_NCCL_CHANNELS * CHANNEL_BYTES / MIB


def test_the_receiver_survives_the_death_of_the_sender(ends, record_property):
    sender, receiver = ends
    receiver.channel.transfer(Transfer(token_count=CHUNKS[0][1]), receiver.ended.put)
    sender.kill()
    sender.join()
    receiver.channel.close()  # In a worker, the end of the connection's gRPC stream does this.
    failed = bool(receiver.failure())
    if ON_GPU:
        torch.cuda.synchronize()  # This hangs if the abandoned receive is still running on the GPU.
    record_property("a dead sender is survived", expect_nccl(TRANSPORT) | {"receive_failed": failed})
    assert failed
