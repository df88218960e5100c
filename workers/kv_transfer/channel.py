"""One end of a channel: a two-rank process group that carries a run of KV heads one way.

Each channel has a thread that waits for its operations, one after another, so that no engine does. An
operation is reported as ended only when it can no longer touch the staging buffer, because its part of the
buffer is then reused. After any error the channel is aborted, and every later operation fails.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from cluster import rpc
from cluster.model.sharding import Route
from cluster.timeouts import TRANSFER_TIMEOUT_S
from protos.rank_pb2 import Transfer
from workers.kv_transfer.endpoint import Endpoint
from workers.process.groups import Group, Work, join_group, join_store

SENDER, RECEIVER = 0, 1
NCCL_POLL_S = 0.0002
PROBE = list(range(16))
NO_TIMEOUT = timedelta(days=1)
# In transfer timeouts. A send also waits until the receiver has room, or has connected to another peer. The
# group's own timeout is longer still, so that a channel notices a stall before torch's watchdog does.
NCCL_SEND_PATIENCE, NCCL_GROUP_PATIENCE = 5, 10

Ended = Callable[[str], None]  # It takes the failure, or the empty string.
Heads = Callable[..., Tensor]  # `StagingBuffer.heads` for one chunk


class ChannelError(RuntimeError):
    """The channel is unusable. torch.distributed raises RuntimeError too, so catch that."""


class Channel(ABC):
    """Any thread may close a channel. One thread at a time makes the other calls."""

    def __init__(self, endpoint: Endpoint, route: Route) -> None:
        self._endpoint = endpoint
        self._route = route
        self._group: Group | None = None
        self._launching = threading.Lock()  # The group is never aborted in the middle of a launch.
        self._failure = ""
        self._thread = ThreadPoolExecutor(1, "kv-channel", _claim_device, (endpoint.staging.device,))

    @abstractmethod
    def connect(self, store_address: str, ended: Ended) -> None: ...

    def transfer(self, chunk: Transfer, ended: Ended) -> None:
        """Sends or receives this channel's heads of a chunk in the staging buffer. It does not wait."""
        if heads := self._route.heads[chunk.group]:
            staging = self._endpoint.staging
            self._start(partial(staging.heads, chunk.offset, chunk.token_count, heads, chunk.group), ended)
        else:  # The channel is there for other layers, whose heads are split in another way.
            self._thread.submit(self._run, lambda: None, ended)

    @abstractmethod
    def _start(self, heads: Heads, ended: Ended) -> None: ...

    def close(self, cause: str = "it was closed") -> None:
        self._failure = self._failure or cause
        self._thread.submit(self._abort)

    def _join(self, store_address: str, medium: torch.device, timeout_s: float) -> None:
        store = join_store(rpc.host_of(store_address), rpc.port_of(store_address), TRANSFER_TIMEOUT_S)
        own_keys = dist.PrefixStore(f"{self._route.source}-{self._route.target}", store)
        side = SENDER if self._endpoint.sends else RECEIVER
        self._group = join_group(own_keys, side, 2, medium, self._endpoint.host, timeout_s, for_kv=True)

    def _launch(self, tensor: Tensor) -> Work:
        if self._failure:  # A connect that was given up may still hold the lock.
            raise ChannelError(self._failure)
        with self._launching:
            if self._group is None:
                raise ChannelError(self._failure)
            if self._endpoint.sends:
                return self._group.send([tensor], RECEIVER, 0)
            return self._group.recv([tensor], SENDER, 0)

    def _run(self, job: Callable[[], object], ended: Ended) -> None:
        """Runs on the channel's thread."""
        try:
            if not self._failure:
                job()
        except Exception as error:
            self._failure = self._failure or _first_line(error)
        if failure := self._failure:
            self._abort()
        ended(failure)

    def _abort(self) -> None:
        with self._launching:
            group, self._group = self._group, None
        if group is not None:
            with suppress(RuntimeError):
                group.abort()


class NcclChannel(Channel):
    """It launches on the caller's thread, which is how its operations take their place among the steps."""

    def __init__(self, endpoint: Endpoint, route: Route) -> None:
        super().__init__(endpoint, route)
        self._connect_ended = threading.Event()

    def connect(self, store_address: str, ended: Ended) -> None:
        """Waits for the peer, because making a communicator may wait for the whole device.

        torch cannot be interrupted while it connects, so that is left to the channel's thread.
        """
        self._thread.submit(
            self._run, partial(self._probe, store_address), lambda _: self._connect_ended.set()
        )
        if not self._connect_ended.wait(TRANSFER_TIMEOUT_S):
            self.close(f"the peer did not connect in {TRANSFER_TIMEOUT_S:g} s")
        ended(self._failure)

    def _start(self, heads: Heads, ended: Ended) -> None:
        """NCCL's own stream first waits for the work queued so far, so a send follows its gather."""
        try:
            work = self._launch(heads())
        except RuntimeError as error:
            self.close(_first_line(error))
            self._thread.submit(ended, self._failure)
        else:
            self._thread.submit(self._run, partial(self._wait, work), ended)

    def close(self, cause: str = "it was closed") -> None:
        super().close(cause)
        self._connect_ended.set()

    def _probe(self, store_address: str) -> None:
        """torch makes the communicator, and NCCL loads its kernel, at the first transfer."""
        device = self._endpoint.staging.device
        self._join(store_address, device, NCCL_GROUP_PATIENCE * TRANSFER_TIMEOUT_S)
        probe = torch.tensor(PROBE if self._endpoint.sends else [0] * len(PROBE), dtype=torch.uint8).to(
            device
        )
        self._wait(self._launch(probe))
        if probe.tolist() != PROBE:
            raise ChannelError("the channel's probe arrived changed")

    def _wait(self, work: Work) -> None:
        """Polls, because a blocking wait for the GPU could not be interrupted."""
        limit_s = TRANSFER_TIMEOUT_S * (NCCL_SEND_PATIENCE if self._endpoint.sends else 1)
        deadline = time.monotonic() + limit_s
        while not work.is_completed():
            if self._failure or time.monotonic() > deadline:
                raise ChannelError(f"a transfer did not end in {limit_s:g} s")
            time.sleep(NCCL_POLL_S)
        work.wait()  # It raises the operation's error, if there was one.


class HostChannel(Channel):
    """gloo, through host memory. It launches nothing that waits for a peer on a GPU, so it needs no order."""

    def __init__(self, endpoint: Endpoint, route: Route) -> None:
        super().__init__(endpoint, route)
        device = endpoint.staging.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def connect(self, store_address: str, ended: Ended) -> None:
        join = partial(self._join, store_address, torch.device("cpu"), TRANSFER_TIMEOUT_S)
        self._thread.submit(self._run, join, ended)

    def _start(self, heads: Heads, ended: Ended) -> None:
        # The engine's stream may still hold this chunk's gather, or the scatter of the one before it.
        queued = torch.cuda.default_stream(self._stream.device).record_event() if self._stream else None
        self._thread.submit(self._run, partial(self._transfer, heads, queued), ended)

    def close(self, cause: str = "it was closed") -> None:
        """gloo has no abort, but any timeout closes its sockets and fails the operation that waits."""
        self._failure = self._failure or cause
        if (group := self._group) is not None:
            with suppress(RuntimeError):
                peer, unused_tag = RECEIVER if self._endpoint.sends else SENDER, 1
                group.recv([torch.empty(1)], peer, unused_tag).wait(timedelta(milliseconds=1))
        super().close(cause)

    def _transfer(self, heads: Heads, queued: torch.cuda.Event | None) -> None:
        on_host = heads(on_host=True)
        if self._endpoint.sends:
            if queued:
                self._copy(on_host, heads(), queued)
            self._launch(on_host).wait(NO_TIMEOUT)  # The receiver may be waiting for room.
        else:
            self._launch(on_host).wait(timedelta(seconds=TRANSFER_TIMEOUT_S))
            if queued:
                self._copy(heads(), on_host, queued)

    def _copy(self, target: Tensor, source: Tensor, after: torch.cuda.Event) -> None:
        after.synchronize()
        with torch.cuda.stream(self._stream):
            target.copy_(source)


def _claim_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _first_line(error: Exception) -> str:
    """Leaves out the C++ stack that torch appends to its messages."""
    return str(error).partition("\n")[0] or type(error).__name__
