"""A KV transfer channel between two processes, over NCCL even on one GPU."""

import multiprocessing
import os
import threading
from contextlib import closing
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch

from cluster.config.settings import Settings
from cluster.timeouts import TRANSFER_TIMEOUT_S
from loadgen.bench.engine.shapes import SHAPES, TINY
from tests.gpu.devices import DEVICE, ON_GPU, devices_for, nccl_environment
from workers.kv_transfer.channel import RECEIVER, SENDER, Channel, TransferEndpoint
from workers.models.loader import size_worker
from workers.process.groups import host_store, join_store
from workers.process.ranks import Placement, rank_environment

pytestmark = pytest.mark.gpu

HOST = "127.0.0.1"
SHAPE = SHAPES["8b"] if ON_GPU else TINY
DEVICES = devices_for(2)


@dataclass
class Transfer:
    sender: multiprocessing.Process
    channel: Channel
    broken: threading.Event
    received: list[torch.Tensor]


def endpoint_on(device):
    return TransferEndpoint(
        worker_id="check",
        rank=0,
        host=HOST,
        spec=SHAPE.spec,
        cache=size_worker(SHAPE.spec, 1, "bfloat16")[0].cache,
        device=device,
        nccl_permits=threading.Semaphore(),
    )


def chunks_on(device):
    """Both processes make the same chunks."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(SHAPE.kv_heads, SHAPE.layers, 2, tokens, SHAPE.spec.head_dim) for tokens in (256, 1, 37)]
    return [torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes]


def send_and_wait_to_be_killed(device, port, environment):
    os.environ.update(environment)
    store, chunks = join_store(HOST, port, TRANSFER_TIMEOUT_S), chunks_on(device)
    store.set("started", "")
    channel = Channel(endpoint_on(device), store, SENDER, ON_GPU, threading.Event())
    for chunk in chunks:
        channel.send(chunk)
    threading.Event().wait()


@pytest.fixture(scope="module")
def transfer():
    environment = rank_environment(Settings(), Placement(HOST, DEVICES, 2)) | nccl_environment(DEVICES)
    with patch.dict(os.environ, environment):
        broken, store = threading.Event(), host_store(HOST, TRANSFER_TIMEOUT_S)
        sender = multiprocessing.get_context("spawn").Process(
            target=send_and_wait_to_be_killed,
            args=(torch.device(DEVICES[1]), store.port, nccl_environment(DEVICES)),
            daemon=True,
        )
        sender.start()
        store.wait(["started"])
        with closing(Channel(endpoint_on(DEVICE), store, RECEIVER, ON_GPU, broken)) as channel:
            received = [channel.receive(tuple(chunk.shape)).clone() for chunk in chunks_on(DEVICE)]
            yield Transfer(sender, channel, broken, received)
        sender.kill()
        if ON_GPU:
            torch.cuda.synchronize()  # This hangs if an abandoned receive is still running on the GPU.


def test_kv_arrives_unchanged(transfer, record_property):
    sent = chunks_on(DEVICE)
    route = {"transport": "NCCL" if ON_GPU else "gloo", "devices": " ".join(DEVICES)}
    record_property("KV arrives unchanged", route | {"bytes": sum(chunk.nbytes for chunk in sent)})
    assert all(torch.equal(*pair) for pair in zip(transfer.received, sent, strict=True))


def test_the_receiver_survives_the_death_of_the_sender(transfer, record_property):
    transfer.sender.kill()
    transfer.sender.join()
    transfer.broken.set()  # In a worker, the end of the channel's gRPC stream sets this.
    with pytest.raises(RuntimeError):
        transfer.channel.receive(tuple(transfer.received[0].shape))
    record_property("a dead sender is survived", {"receive_failed": True})
