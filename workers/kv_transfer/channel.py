"""One end of a KV transfer channel: a two-rank process group that carries tensors one way.

A channel is strictly ordered, because NCCL ignores tags. Its gRPC stream announces each tensor, and a
receive is posted only once the sender holds the data, so no NCCL kernel waits on a peer's engine.
Each end has a thread of its own and, on a GPU, a stream of its own. After any error it is discarded.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist

from cluster.model.cache_spec import CacheSpec
from cluster.model.spec import ModelSpec
from cluster.timeouts import TRANSFER_TIMEOUT_S
from workers.kernels.select import DTYPES
from workers.process.groups import Work, join_group

SENDER, RECEIVER = 0, 1
GPU_POLL_S = 0.0002


class ChannelError(RuntimeError):
    """The channel is unusable. torch.distributed raises RuntimeError too, so catch that."""


def first_line(error: Exception) -> str:
    """Leaves out the C++ stack that torch appends to its messages."""
    return str(error).partition("\n")[0] or type(error).__name__


@dataclass(frozen=True)
class TransferEndpoint:
    """What a rank's channels share."""

    worker_id: str
    rank: int
    host: str
    spec: ModelSpec
    cache: CacheSpec
    device: torch.device
    # Each NCCL communicator costs GPU memory. A channel that finds no permit goes through host memory.
    nccl_permits: threading.Semaphore

    @contextmanager
    def nccl_offer(self) -> Iterator[str]:
        """Holds a permit and yields this rank's GPU id, or yields the empty string if NCCL cannot be used."""
        if self.device.type != "cuda" or not self.nccl_permits.acquire(blocking=False):
            yield ""
            return
        try:
            # NCCL tells GPUs apart by this pair.
            yield f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(self.device).uuid}"
        finally:
            self.nccl_permits.release()

    def buffer(self, shape: tuple[int, ...]) -> torch.Tensor:
        """torch keeps freed GPU memory for each stream apart, so all channels allocate on one idle stream."""
        with torch.cuda.stream(self._buffer_stream) if self.device.type == "cuda" else nullcontext():
            return torch.empty(shape, dtype=DTYPES[self.cache.dtype], device=self.device)

    @cached_property
    def _buffer_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)


class Channel:
    """One thread uses a channel, though any thread may set `broken`."""

    def __init__(
        self, endpoint: TransferEndpoint, store: dist.Store, side: int, nccl: bool, broken: threading.Event
    ) -> None:
        self._endpoint = endpoint
        self._broken = broken
        self._medium = endpoint.device if nccl else torch.device("cpu")
        if endpoint.device.type == "cuda":
            torch.cuda.set_device(endpoint.device)
            torch.cuda.set_stream(torch.cuda.Stream(endpoint.device, priority=-1))
        # The group's own timeout is long, so that `_finish` notices a stall before NCCL's watchdog does.
        timeout_s = TRANSFER_TIMEOUT_S * (10 if nccl else 1)
        self._group = join_group(store, side, 2, self._medium, endpoint.host, timeout_s, for_kv=True)
        try:
            self._probe(side)
        except RuntimeError:
            self.close()
            raise

    def _probe(self, side: int) -> None:
        """NCCL connects on first use, which should not happen in the middle of a request's transfer."""
        probe = torch.arange(8, device=self._endpoint.device).to(DTYPES[self._endpoint.cache.dtype])
        if side == SENDER:
            self.send(probe)
        elif not torch.equal(self.receive((8,)), probe):
            raise ChannelError("the channel's probe arrived changed")

    def send(self, tensor: torch.Tensor) -> None:
        outgoing = tensor.to(self._medium)
        self._finish(lambda: self._group.send([outgoing], RECEIVER, 0))

    def receive(self, shape: tuple[int, ...]) -> torch.Tensor:
        """The result is complete, and on this rank's device."""
        result = self._endpoint.buffer(shape)
        incoming = (
            result if self._medium == self._endpoint.device else torch.empty_like(result, device=self._medium)
        )
        self._finish(lambda: self._group.recv([incoming], SENDER, 0))
        return result if incoming is result else result.copy_(incoming)

    def _finish(self, start: Callable[[], Work]) -> None:
        start().wait()
        if self._medium.type != "cuda":
            return
        # NCCL's wait only orders the stream, and a blocking wait on the stream could not be interrupted.
        done = torch.cuda.current_stream().record_event()
        deadline = time.monotonic() + TRANSFER_TIMEOUT_S
        while not done.query():
            if self._broken.wait(GPU_POLL_S) or time.monotonic() > deadline:
                raise ChannelError("the peer stopped in the middle of a transfer")

    def close(self) -> None:
        """Also drops the group, or its sockets would stay open while any traceback refers to this channel."""
        self._group.abort()
        del self._group
