"""A cluster deployed from a Serve config, as by `serve deploy`, on a Ray that declares a few GPUs.

The workers compute on the CPU, but each asks Ray for a GPU, so that the GPUs can run out.
"""

import os
import subprocess
import sys
import time
import urllib.error
from contextlib import contextmanager, suppress
from multiprocessing.connection import Pipe

from cluster.timeouts import TIME_SCALE_VARIABLE
from deploy.local.preflight import claim_port
from loadgen.clients.local_cluster import free_ports
from tests.support.live import Client, eventually

GPUS = 4
ENDLESS = 200_000  # No test waits for an answer of this many tokens to end.
PATIENCE_S = 180
TIME_SCALE = "0.5"


def until(condition):
    """`eventually` for a cluster on Ray, which may take long and which pays CPU for each look."""

    def look():
        with suppress(urllib.error.HTTPError):  # There is no status while the control plane is away.
            if result := condition():
                return result
        time.sleep(0.2)
        return False

    return eventually(look, PATIENCE_S)


class Declared(Client):
    """Takes the arguments of `deploy.app:build`."""

    def __init__(self, **arguments):
        http_port, grpc_port, *self._proxy_ports = ports = free_ports(4)
        for port in ports:  # Ray opens dozens of ports first, and might otherwise take one of these.
            claim_port("127.0.0.1", port, "free_ports")
        self.connect(http_port, grpc_port)
        self._arguments = {"device": "cpu", "http_port": http_port, "grpc_port": grpc_port, **arguments}

    def __enter__(self):
        self._driver, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.end_to_end.declared_driver", str(theirs.fileno()), str(GPUS)],
                env=os.environ | {TIME_SCALE_VARIABLE: TIME_SCALE},
                pass_fds=[theirs.fileno()],
            )
        try:
            self._call("start_serve", *self._proxy_ports)
            self.deploy()
            until(self._is_up)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._driver.close()
        self.process.wait(60)

    def deploy(self, **sizes):
        one_gpu = {"num_cpus": 0, "num_gpus": 1}
        deployments = [
            {"name": "control-plane", "user_config": sizes},
            *({"name": role, "ray_actor_options": one_gpu} for role in ("prefill", "decode")),
        ]
        application = {"import_path": "deploy.app:build", "args": self._arguments, "deployments": deployments}
        self._call("deploy", {"applications": [application | {"route_prefix": None}]})

    def change(self, sizes=None, **arguments):
        """Deploys the config again, with these of its `args` changed."""
        self._arguments |= arguments
        self.deploy(**sizes or {})

    def fix_sizes(self, **sizes):
        """Returns once each pool has that many workers, all ready."""
        self.deploy(**sizes)
        until(lambda: all(len(self.workers(r)) == len(self.ready_ids(r)) == n for r, n in sizes.items()))

    @contextmanager
    def second_application(self, **arguments):
        """Runs one as `serve run` would, and yields a client of Serve's proxies, which lead to it."""
        self._call("run", "second", arguments)
        try:
            yield Client().connect(*self._proxy_ports)
        finally:
            self._call("delete", "second")

    def _is_up(self):
        failure = self._call("failure")
        assert not failure, f"Serve gave up on the application: {failure}"
        return self.healthy()

    def _call(self, name, *arguments):
        try:
            self._driver.send((name, arguments))
            return self._driver.recv()
        except (EOFError, OSError):
            raise AssertionError("Ray's driver ended; its traceback is in the captured stderr") from None
