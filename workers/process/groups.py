"""Process groups built directly on a store, so that each is independent of every other."""

import socket
from datetime import timedelta
from typing import Protocol, cast

import torch
import torch.distributed as dist

# A transfer may use this many thread blocks, which leaves room for an all-reduce beside it.
CHANNEL_BLOCKS = 4


class Work(Protocol):
    def wait(self, timeout: timedelta = ..., /) -> bool: ...

    def is_completed(self) -> bool: ...


class Group(Protocol):
    """The part of torch's gloo and NCCL back ends that Baton uses."""

    def rank(self) -> int: ...

    def size(self) -> int: ...

    def allreduce(self, tensors: list[torch.Tensor], /) -> Work: ...

    def broadcast(self, tensor: torch.Tensor, root: int, /) -> Work: ...

    def _allgather_base(self, output: torch.Tensor, tensor: torch.Tensor, /) -> Work: ...

    def send(self, tensors: list[torch.Tensor], peer: int, tag: int, /) -> Work: ...

    def recv(self, tensors: list[torch.Tensor], peer: int, tag: int, /) -> Work: ...

    def abort(self) -> None: ...


def host_store(host: str, timeout_s: float) -> dist.TCPStore:
    """A store on a free port of `host`. It gets its socket from us, because its own binds every interface."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout_s),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_store(host: str, port: int, timeout_s: float) -> dist.TCPStore:
    return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout_s))


def join_group(
    store: dist.Store,
    rank: int,
    size: int,
    device: torch.device,
    host: str,
    timeout_s: float,
    *,
    for_kv: bool = False,
) -> Group:
    """Joins over NCCL on a GPU, and over gloo on a CPU. A group `for_kv` runs beside the TP group."""
    timeout = timedelta(seconds=timeout_s)
    if device.type == "cuda":
        nccl = dist.ProcessGroupNCCL.Options()
        nccl._timeout = timeout
        if for_kv:
            nccl.config.min_ctas, nccl.config.max_ctas = 1, CHANNEL_BLOCKS
            nccl.config.blocking = 0  # A blocking connection to a dead peer would never return.
            nccl.is_high_priority_stream = True  # It then shares no stream with the all-reduces.
        return cast(Group, dist.ProcessGroupNCCL(store, rank, size, nccl))
    gloo = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    gloo._timeout = timeout
    gloo._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
    return cast(Group, dist.ProcessGroupGloo(store, rank, size, gloo))
