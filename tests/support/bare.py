"""A real cluster without Ray, which starts in a fraction of the time and costs almost nothing when idle."""

import os
import tempfile
import threading
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Pipe
from pathlib import Path

import psutil

from cluster import rpc
from cluster.config.settings import DEFAULT_MODEL, Settings
from cluster.timeouts import TIME_SCALE_VARIABLE
from tests.support.fork_server import ForkServer
from tests.support.live import Client, eventually, survivors

HOST_MODULE = "tests.support.bare_host"


@cache
def _fork_server():
    return ForkServer.preloading(HOST_MODULE)


class Bare(Client):
    """Takes the keywords of `Settings`, with float32 as the default. Pools start at their minimum.

    It is itself a client of the first router, and `routers` has a client for each. `time_scale` is the
    cluster's BATON_TIME_SCALE. With `places`, the control plane starts the workers, at most that many at
    once, and can roll out a model.
    """

    def __init__(self, model=DEFAULT_MODEL, *, time_scale=0.25, places=None, **settings):
        self.settings = Settings(model=str(model), **{"dtype": "float32", "device": "cpu"} | settings)
        self.routers = []
        rpc.cluster_token()  # The host inherits it, so a test may call internal ports.
        self._calling = threading.Lock()
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self._host, theirs = Pipe()
        with theirs:
            # Only the ranks may use several threads, since the host has yet to fork.
            environment = os.environ | {TIME_SCALE_VARIABLE: str(time_scale), "OMP_NUM_THREADS": "1"}
            fd = theirs.fileno()
            self.process = _fork_server().start(HOST_MODULE, [str(fd)], environment, [fd], self._log.fileno())
        self._host.send((self.settings, places))

    def __enter__(self):
        try:
            self.routers = [Client().connect(*ports) for ports in self._call("start")]
            self.http_url, self.grpc_url = self.routers[0].http_url, self.routers[0].grpc_url
            if all(bounds.least for bounds in self.settings.bounds.values()):
                eventually(lambda: all(router.healthy() for router in self.routers))
        except BaseException:
            print(*self.output, sep="\n")
            self.stop()
            raise
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(*self.output[-100:], sep="\n")
        self.stop()

    def stop(self):
        processes = self.processes() if self.process.poll() is None else []
        for process in processes:  # A frozen rank would not follow its supervisor.
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._host.close()
        eventually(lambda: not survivors(processes))

    @property
    def output(self):
        """The log lines of every process so far."""
        return Path(self._log.name).read_text(errors="replace").splitlines()

    def add_worker(self, role, **settings):
        """Returns its id once it is ready. `settings` replace the cluster's, for this worker alone."""
        return self._call("add_worker", role, **settings)

    def remove_worker(self, worker_id, grace_s=0):
        """Unlike a worker that dies or is drained, this one is not replaced."""
        self._call("remove_worker", worker_id, grace_s)

    def reshape(self, **tps):
        """Leaves each role with one worker for each TP in its list. Workers that fit are kept."""
        missing = [(role, tp) for role in tps for tp in tps[role]]
        for worker in self.workers():
            if (worker["role"], worker["tp"]) in missing:
                missing.remove((worker["role"], worker["tp"]))
            else:
                self.remove_worker(worker["id"])
        for role, tp in missing:
            self.add_worker(role, tp=tp)
        eventually(self.healthy)

    def stop_control_plane(self):
        self._call("stop_control_plane")

    def start_control_plane(self):
        """The new control plane listens on another port."""
        self._call("start_control_plane")

    def restart_router(self, router):
        """The new router takes the same ports, so the client `router` goes on working."""
        ports = [int(url.rpartition(":")[2]) for url in (router.http_url, router.grpc_url)]
        self._call("stop_router", ports[0])
        self._call("start_router", *ports)
        for client in (self, router):
            vars(client).pop("grpc", None)  # Its channel would back off before it connected again.
        eventually(router.healthy)

    def _call(self, name, *arguments, **keywords):
        with self._calling:
            self._host.send((name, arguments, keywords))
            result = self._host.recv()
        if isinstance(result, Exception):
            raise result
        return result
