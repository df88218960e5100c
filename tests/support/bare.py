"""A real cluster without Ray, which starts in a fraction of the time and costs almost nothing when idle."""

import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path

import psutil

from cluster import rpc
from cluster.config.settings import DEFAULT_MODEL, Settings
from tests.support.live import Client, eventually, survivors

ROOT = Path(__file__).parents[2]


class Bare(Client):
    """Takes the keywords of `Settings`, with float32 as the default. Pools start at their minimum.

    It is itself a client of the first router, and `routers` has one for each.
    """

    def __init__(self, model=DEFAULT_MODEL, **settings):
        self.settings = Settings(model=str(model), **{"dtype": "float32", "device": "cpu"} | settings)
        self.routers = []
        rpc.cluster_token()  # The host inherits it, so a test may call internal ports.
        self._calling = threading.Lock()
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self._host, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.support.bare_host", str(theirs.fileno())],
                cwd=ROOT,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
            )
        self._host.send(self.settings)

    def __enter__(self):
        try:
            self.routers = [_client(*ports) for ports in self._call("start")]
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
        """Unlike one that dies or is drained, it is not replaced."""
        self._call("remove_worker", worker_id, grace_s)

    def stop_control_plane(self):
        self._call("stop_control_plane")

    def start_control_plane(self):
        """A new one, on another port."""
        self._call("start_control_plane")

    def restart_router(self, router):
        """A new one on the same ports, so that `router` is then a client of that."""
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


def _client(http_port, grpc_port):
    client = Client()
    client.http_url, client.grpc_url = f"http://127.0.0.1:{http_port}", f"grpc://127.0.0.1:{grpc_port}"
    return client
