"""Moves KV between two processes over NCCL, even on one GPU, and then loses the sender."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import closing

import torch
from torch import Tensor

from cluster.config.settings import Settings
from cluster.timeouts import TRANSFER_TIMEOUT_S
from loadgen.bench.gpu.checks.placement import devices_for, nccl_environment
from loadgen.bench.gpu.shapes import CHECKED_ON_CPU, SHAPES
from loadgen.bench.gpu.suite import Finding
from workers.kv_transfer.channel import RECEIVER, SENDER, Channel, TransferEndpoint
from workers.process.groups import host_store, join_store
from workers.process.ranks import Placement, rank_environment

HOST = "127.0.0.1"
PIECE_TOKENS = [256, 1, 37]


def check_link(device: torch.device) -> Iterator[Finding]:
    devices, nccl = devices_for(2, device), device.type == "cuda"
    os.environ.update(rank_environment(Settings(), Placement(HOST, devices, 2)) | nccl_environment(devices))
    end, broken, store = _end_on(device), threading.Event(), host_store(HOST, TRANSFER_TIMEOUT_S)
    sender = multiprocessing.get_context("spawn").Process(
        target=_send, args=(torch.device(devices[1]), store.port, nccl_environment(devices)), daemon=True
    )
    sender.start()
    store.wait(["started"])
    with closing(Channel(end, store, RECEIVER, nccl, broken)) as wire:
        chunks = [_piece(end, tokens) for tokens in PIECE_TOKENS]
        same = [torch.equal(wire.receive(tuple(chunk.shape)), chunk) for chunk in chunks]
        route = {"transport": "NCCL" if nccl else "gloo", "devices": " ".join(devices)}
        yield Finding("KV arrives unchanged", {**route, "bytes": sum(p.nbytes for p in chunks)}, all(same))

        sender.kill()
        sender.join()
        broken.set()  # as the end of a link's gRPC stream does
        try:
            wire.receive(tuple(chunks[0].shape))
            noticed = False
        except RuntimeError:
            noticed = True
    if nccl:
        torch.cuda.synchronize()  # This hangs if the abandoned receive is still on the GPU.
    yield Finding("a dead sender is survived", {"receive_failed": noticed}, noticed)


def _send(device: torch.device, port: int, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    end, store = _end_on(device), join_store(HOST, port, TRANSFER_TIMEOUT_S)
    chunks = [_piece(end, tokens) for tokens in PIECE_TOKENS]
    store.set("started", "")
    wire = Channel(end, store, SENDER, device.type == "cuda", threading.Event())
    for chunk in chunks:
        wire.send(chunk)
    threading.Event().wait()  # until it is killed


def _end_on(device: torch.device) -> TransferEndpoint:
    spec = (SHAPES["8b"] if device.type == "cuda" else CHECKED_ON_CPU).spec
    return TransferEndpoint(
        worker_id="check",
        rank=0,
        host=HOST,
        spec=spec,
        heads=range(spec.kv_heads),
        device=device,
        dtype=torch.bfloat16,
        nccl_permits=threading.Semaphore(),
    )


def _piece(end: TransferEndpoint, tokens: int) -> Tensor:
    """The same on both sides."""
    shape = (len(end.heads), end.spec.layers, 2, tokens, end.spec.head_dim)
    return torch.randn(shape, generator=torch.Generator().manual_seed(tokens)).to(end.device, end.dtype)
