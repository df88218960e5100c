"""A Ray cluster of three machines, on which Baton is installed from its wheel."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import psutil
import yaml

from deploy.ray.start import OBJECT_STORE_BYTES
from tests.end_to_end.nodes.network import Network
from tests.support.live import Client, concurrently

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
GPUS = (3, 2, 3)
RAY_PORT, DASHBOARD_PORT = 7379, 7265
DASHBOARD = f"http://127.0.0.1:{DASHBOARD_PORT}"  # on the head


def install_wheel(folder):
    """Returns a Python that has our dependencies, but that cannot see this checkout."""
    source = folder / "source"
    for package in ROOT.glob("*/__init__.py"):
        shutil.copytree(
            package.parent, source / package.parent.name, ignore=shutil.ignore_patterns("*.so", "*.pyc")
        )
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, source)
    venv.create(folder / "venv", symlinks=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    no_compiler = os.environ | {"CC": "false"}  # The optional kernels would take as long as all the rest.
    subprocess.run([*pip, "wheel", *offline, "--wheel-dir", folder, source], env=no_compiler, check=True)
    subprocess.run(
        [*pip, "install", *offline, "--no-compile", "--target", packages, *folder.glob("*.whl")], check=True
    )
    shutil.rmtree(source)
    # Python does not read the .pth files of a folder named in one, so an editable install stays out of sight.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(HERE / "declared_gpus.py", packages)
    return folder / "venv/bin/python"


class RayNodes(Network):
    def __init__(self, python):
        super().__init__()
        self._python = python
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "BATON_", "PYTHON", "CUDA_"))
        }
        self._environment = inherited | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
            "RAY_raylet_start_wait_time_s": "60",  # for a busy machine, as are the next four
            "RAY_agent_register_timeout_ms": "240000",
            "RAY_worker_register_timeout_seconds": "240",
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "240",
            "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
            "HF_HUB_OFFLINE": "1",
            "RES_OPTIONS": "attempts:0",  # There is no name server to ask.
        }

    def start(self, *, dashboard):
        # Ray's socket paths must stay under about 100 bytes, so pytest's folder is too deep.
        self.folder = Path(tempfile.mkdtemp(prefix="nodes-", dir="/tmp"))
        self.head, *others = (self.add_machine() for _ in GPUS)
        self.address = f"{self.head.addresses['front']}:{RAY_PORT}"
        ports = [f"--port={RAY_PORT}", f"--dashboard-port={DASHBOARD_PORT}"]
        self._start_node(self.head, "--head", *ports, f"--include-dashboard={dashboard}")
        concurrently(lambda machine: self._start_node(machine, f"--address={self.address}"), others)

    def add_machine(self):
        machine = super().add_machine()
        self.home(machine).mkdir()
        return machine

    def _start_node(self, machine, *role):
        assert "default" not in machine.ip("route")
        options = {
            "node-ip-address": machine.addresses["front"],
            "num-cpus": 1,
            "num-gpus": GPUS[self.machines.index(machine)],
            "object-store-memory": OBJECT_STORE_BYTES,
            # Ray gives its agents only 15 s for each port that they choose themselves.
            "dashboard-agent-grpc-port": 7001,
            "metrics-export-port": 7002,
            "runtime-env-agent-port": 7003,
            "temp-dir": self.home(machine),
        }
        self.run(machine, "ray", "start", *role, *(f"--{name}={value}" for name, value in options.items()))

    def home(self, machine):
        return self.folder / str(self.machines.index(machine))

    def run(self, machine, *command):
        """Runs one of Ray's commands, and returns what it printed."""
        isolated = [self._python, "-P", HERE / "isolated.py", self.home(machine), machine.addresses["front"]]
        with tempfile.TemporaryFile("w+") as output:  # A pipe would stay open in the daemons that it starts.
            status = self._spawn(machine, [*isolated, *command], output, stderr=None).wait(300)
            output.seek(0)
            assert status == 0, output.read()
            return output.read()

    def cpu_usage(self):
        """The reserved and total CPUs that `ray status` shows, such as "1.0/3.0"."""
        status = self.run(self.head, "ray", "status", f"--address={self.address}")
        return next(line for line in status.splitlines() if line.endswith(" CPU")).split()[0]

    def serve_deploy(self, config):
        (path := self.folder / "serve.yaml").write_text(yaml.safe_dump(config))
        self.run(self.head, "serve", "deploy", path, f"--address={DASHBOARD}")

    def serve_status(self):
        return yaml.safe_load(self.run(self.head, "serve", "status", f"--address={DASHBOARD}"))[
            "applications"
        ]

    def baton_serve(self, machine, *arguments, **environment):
        command = [self._python, "-m", "deploy.cli.main", "serve", "--ray-address", self.address, *arguments]
        return Foreground(self._spawn(machine, command, subprocess.PIPE, subprocess.STDOUT, environment))

    def _spawn(self, machine, command, stdout, stderr, environment=()):
        return subprocess.Popen(
            machine.command(self.home(machine), *command),
            env=self._environment | dict(environment),
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            text=True,
        )

    def client(self, host, http_port=8000, grpc_port=9000):
        return Client().connect(self.forward(host, http_port), self.forward(host, grpc_port))

    def machine_of(self, worker):
        return next(machine for machine in self.machines if worker["node"] in machine.addresses.values())


class Foreground:
    def __init__(self, process):
        self._process = process
        self.output = ""

    def wait_for(self, text):
        for line in self._process.stdout:
            self.output += line
            if text in line:
                return line
        raise AssertionError(self.output)

    def interrupt(self):
        (command,) = psutil.Process(self._process.pid).children()  # under nsenter
        command.send_signal(signal.SIGINT)
        return self.wait()

    def wait(self):
        self.output += self._process.stdout.read()
        self._process.stdout.close()
        return self._process.wait()
