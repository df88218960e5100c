"""Simulated machines. Each has its own network and process namespaces, and no route to the outside."""

import ctypes
import os
import select
import signal
import socket
import socketserver
import subprocess
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

# Each interface has one of the address ranges that are reserved for documentation.
NETWORKS = {"front": "192.0.2.", "fabric": "198.51.100."}
# The first process reaps orphans. It ends when the test run closes its input, and the machine ends with it.
BOOT = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
INIT = ["env", "--ignore-signal=CHLD", "cat"]


def why_no_namespaces():
    probe = [*BOOT, "sh", "-c", "ip link add name sw type bridge && ip link add type veth && which nsenter"]
    try:
        result = subprocess.run(probe, capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return result.stderr.strip() or "nsenter is missing" if result.returncode else None


class Machine:
    def __init__(self):
        self._boot = subprocess.Popen(
            [*BOOT, *INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        self._boot.stdin.write(b"\n")
        assert self._boot.stdout.readline() == b"\n"
        self.pid = int(Path(f"/proc/{self._boot.pid}/task/{self._boot.pid}/children").read_text())
        self.addresses = {}
        self.ip("link set lo up")

    def command(self, folder, *command):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--pid", "--mount", f"--wd={folder}"]
        return [*enter, *map(str, command)]

    def ip(self, *lines):
        command = ["nsenter", f"--target={self.pid}", "--net", "ip", "-batch", "-"]
        return subprocess.run(
            command, input="\n".join(lines), text=True, check=True, stdout=subprocess.PIPE
        ).stdout

    def enter(self):
        """Moves the calling thread into this machine's network."""
        with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def power_off(self):
        if self._boot.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
            self._boot.communicate()


class Network(ExitStack):
    """Every machine has a cable to each of two switches."""

    def __init__(self):
        super().__init__()
        self._switches = self._boot()
        self._switches.ip(*(f"link add name {name} up type bridge" for name in NETWORKS))
        self.machines = []

    def add_machine(self):
        machine = self._boot()
        self.machines.append(machine)
        for name, prefix in NETWORKS.items():
            port = self._port(machine, name)
            machine.addresses[name] = f"{prefix}{len(self.machines)}"
            self._switches.ip(f"link add name {port} type veth peer name {name} netns {machine.pid}")
            machine.ip(f"address add {machine.addresses[name]}/24 dev {name}", f"link set dev {name} up")
            self._switches.ip(f"link set dev {port} up master {name}")
        return machine

    def cut(self, machine, name):
        """Takes the machine's port off the switch, so that neither end sees its interface go down."""
        self._switches.ip(f"link set dev {self._port(machine, name)} nomaster")

    def mend(self, machine, name):
        self._switches.ip(f"link set dev {self._port(machine, name)} master {name}")

    def forward(self, host, port):
        """Returns a loopback port that leads to `host` as seen from the first machine."""
        server = self.enter_context(_Forwarder(self.machines[0], (host, port)))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self.callback(server.shutdown)
        return server.server_address[1]

    def _port(self, machine, name):
        return f"{name}{self.machines.index(machine)}"

    def _boot(self):
        machine = Machine()
        self.callback(machine.power_off)
        return machine


class _Forwarder(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, machine, target):
        super().__init__(("127.0.0.1", 0), None)
        self._machine, self._target = machine, target

    def finish_request(self, outside, _):
        self._machine.enter()
        with suppress(OSError), socket.create_connection(self._target) as inside:
            other = {outside: inside, inside: outside}
            while True:
                for end in select.select(other, [], [])[0]:
                    if not (data := end.recv(1 << 16)):
                        return
                    other[end].sendall(data)
