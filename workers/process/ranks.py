"""Starting and ending the processes of one worker. This runs in the supervisor, which never loads torch."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

import workers
from cluster import rpc
from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.members import new_worker_id
from protos.rank_pb2 import RankLaunch, RankStarted

# Baton itself discards a channel to a dead peer and ends a hung worker. These override what a rank inherits,
# because with other values torch ends a healthy process, or passes half a transfer off as whole.
NCCL_LEAVES_FAILURES_TO_US = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    # Otherwise one group's error makes another group's monitor end the process, eight minutes later.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


@dataclass(frozen=True)
class Placement:
    host: str  # an address of this machine that the cluster can reach
    devices: Sequence[str]  # one for each rank
    sharers: int  # ranks of any worker that share one of those devices


class RankProcesses:
    """`settings.model` must be a folder."""

    def __init__(self, role: str, settings: Settings, placement: Placement, worker_id: str = "") -> None:
        self.worker_id = worker_id or new_worker_id(role)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._sockets: list[Connection] = []
        order_sockets, transfer_sockets = (_sockets_to_rank_0(len(placement.devices)) for _ in range(2))
        for rank, device in enumerate(placement.devices):
            launch = RankLaunch(
                worker_id=self.worker_id,
                role=role,
                rank=rank,
                settings_json=settings.to_json(),
                device=device,
                sharers=placement.sharers,
                shared_cores=usable_cores() if _lends_cores(settings, placement) else 0,
                host=placement.host,
                order_fds=[end.fileno() for end in order_sockets[rank]],
                transfer_fds=[end.fileno() for end in transfer_sockets[rank]],
            )
            self._spawn(launch, rank_environment(settings, placement))
            for end in (*order_sockets[rank], *transfer_sockets[rank]):
                end.close()

    def _spawn(self, launch: RankLaunch, environment: dict[str, str]) -> None:
        ours, theirs = Pipe()
        with theirs:
            # -P: a folder named `workers` or `cluster` in the working directory must not shadow ours.
            command = [sys.executable, "-P", "-m", "workers.engine.main", str(theirs.fileno())]
            self._processes.append(
                subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno(), *launch.order_fds, *launch.transfer_fds],
                    # Its own group keeps Ctrl-C from a rank, since the command stops ranks in order. It also
                    # makes the system send SIGHUP to a frozen rank if the supervisor dies.
                    process_group=0,
                )
            )
        ours.send_bytes(launch.SerializeToString())
        self._sockets.append(ours)

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    async def started(self) -> list[RankStarted]:
        """Each rank's profile, and rank 0's address. Raises the first rank's failure."""
        replies: dict[int, RankStarted] = {}
        while len(replies) < len(self._sockets):
            rank, reply = await self._next_message()
            if reply.failure:
                raise SetupError(reply.failure)
            replies[rank] = reply
        return [replies[rank] for rank in sorted(replies)]

    async def ended(self) -> str:
        """Waits until a started rank fails, and says how."""
        _, reply = await self._next_message()
        return reply.failure

    async def _next_message(self) -> tuple[int, RankStarted]:
        loop = asyncio.get_running_loop()
        readable: asyncio.Queue[int] = asyncio.Queue()
        for rank, connection in enumerate(self._sockets):
            loop.add_reader(connection.fileno(), readable.put_nowait, rank)
        try:
            rank = await readable.get()
        finally:
            for connection in self._sockets:
                loop.remove_reader(connection.fileno())
        try:
            return rank, RankStarted.FromString(self._sockets[rank].recv_bytes())
        except (EOFError, OSError):
            code = await asyncio.to_thread(self._processes[rank].wait)
            how = f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"
            hint = " (as the system does when memory runs out)" if code == -9 else ""
            return rank, RankStarted(failure=f"rank {rank} {how}{hint}")

    def usage(self) -> tuple[int, int]:
        """Resident bytes and open files, over all ranks."""
        memory = files = 0
        for pid in self.pids:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                memory += process.memory_info().rss
                files += process.num_fds()
        return memory, files

    def kill(self) -> None:
        """Kills the ranks, which hold nothing that needs saving. It may be called twice."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()


def _sockets_to_rank_0(ranks: int) -> list[list[socket.socket]]:
    """Each rank's ends of the socket pairs that join rank 0 to the others."""
    pairs = [socket.socketpair() for _ in range(ranks - 1)]
    return [[leader for leader, _ in pairs]] + [[follower] for _, follower in pairs]


def usable_cores() -> int:
    """Physical cores among those that this process may use: a second thread on a core adds no arithmetic."""
    logical = psutil.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    with suppress(OSError, ValueError):  # No container, or a quota of "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        allowed = min(allowed, max(1, quota // period))
    return min(allowed, psutil.cpu_count(logical=False) or logical)


def _lends_cores(settings: Settings, placement: Placement) -> bool:
    has_neighbours = placement.sharers > len(placement.devices)
    return placement.devices[0] == "cpu" and has_neighbours and not settings.threads


def rank_environment(settings: Settings, placement: Placement) -> dict[str, str]:
    on_cpu = placement.devices[0] == "cpu"
    threads = str(settings.threads or (max(1, usable_cores() // placement.sharers) if on_cpu else 1))
    defaults = {"TORCH_NCCL_NONBLOCKING_TIMEOUT": "60"}  # seconds for a channel to connect
    # By default an idle thread spins for milliseconds: on a lent core, or on the one that the router needs
    # between the steps of an embedding model.
    if _lends_cores(settings, placement) or (on_cpu and not settings.generates):
        defaults["GOMP_SPINCOUNT"] = "20000"
    # Left to itself, NCCL may listen on any interface, such as docker0. "=" asks for exactly this one.
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == placement.host for each in addresses):
            defaults["NCCL_SOCKET_IFNAME"] = f"={name}"
    chosen = {"NCCL_SOCKET_IFNAME": f"={settings.interface}"} if settings.interface else {}
    search_path = [os.environ.get("PYTHONPATH"), str(Path(workers.__file__).parents[1])]
    return {
        **defaults,
        **os.environ,
        **chosen,
        **NCCL_LEAVES_FAILURES_TO_US,
        rpc.TOKEN_VARIABLE: rpc.cluster_token(),
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        # Ranks use only numeric addresses, yet torch's store asks DNS for their names, to put in its logs.
        "RES_OPTIONS": "attempts:0",
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
    }
