"""Starts Python processes by forking one that has already imported torch, which saves seconds for each.

For each process the server forks a monitor, which forks the process itself. The monitor reports its pid and
exit status to the caller, and kills it when the caller asks or ends.
"""

import fcntl
import gc
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

ROOT = Path(__file__).parents[2]
OUR_PACKAGES = ("cluster", "router", "workers", "tests")
MAX_FDS = 64


class ForkServer:
    """The server ends when the process that made this object does."""

    def __init__(self, requests):
        self._requests = requests

    @classmethod
    def preloading(cls, *modules):
        """A new interpreter that has imported the libraries which `modules` need."""
        ours, theirs = socket.socketpair()
        with theirs:
            subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), *modules],
                cwd=ROOT,
                env=os.environ | {"OMP_NUM_THREADS": "1"},  # A pool of threads would not survive a fork.
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # After Ctrl-C, the monitors must still end their processes.
            )
        return cls(ours)

    @classmethod
    def from_this_process(cls):
        """Call this before any thread has started."""
        ours, theirs = socket.socketpair()
        _fork(lambda: (ours.close(), _serve(theirs)))
        theirs.close()
        return cls(ours)

    def start(self, module, arguments, env, pass_fds=(), output=1):
        """Runs `python -m module`. `pass_fds` keep their numbers, and `output` takes stdout and stderr."""
        fds = {1: output, 2: output} | {fd: fd for fd in pass_fds}
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._requests, [b"\0"], [theirs.fileno(), *fds.values()])
        ours.send((module, list(arguments), dict(env), list(fds)))
        return ForkedProcess(ours)


class ForkedProcess:
    """The part of `subprocess.Popen` that a supervisor and the tests use."""

    def __init__(self, monitor):
        self._monitor = monitor
        self._waiting = threading.Lock()
        self.pid = monitor.recv()
        self.returncode = None

    def kill(self):
        with suppress(OSError):  # It has ended already.
            self._monitor.send("kill")

    def poll(self):
        return self.wait() if self._monitor.poll() else None

    def wait(self):
        with self._waiting:
            if self.returncode is None:
                try:
                    self.returncode = self._monitor.recv()
                except (EOFError, OSError):  # The monitor was killed together with its process.
                    self.returncode = -signal.SIGKILL
            return self.returncode


def _fork(function, *arguments):
    """Returns the pid of a child that runs `function` and ends."""
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _serve(requests):
    gc.freeze()  # A collection in a child would copy every page that it visits.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the monitors.
    while fds := socket.recv_fds(requests, 1, MAX_FDS)[1]:
        _fork(_monitor, *fds)
        for fd in fds:
            os.close(fd)


def _monitor(caller_fd, *fds):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    caller = Connection(caller_fd)
    module, arguments, environment, numbers = caller.recv()
    pid = _fork(_run, module, arguments, environment, dict(zip(numbers, fds, strict=True)))
    for fd in fds:
        os.close(fd)

    def kill_when_told():
        with suppress(EOFError, OSError):
            caller.recv()
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_when_told, daemon=True).start()
    with suppress(OSError):
        caller.send(pid)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        caller.send(status)


def _run(module, arguments, environment, fds):
    os.setpgid(0, 0)
    _keep_only(fds)
    os.environ.clear()
    os.environ.update(environment)
    if "torch" in sys.modules and "OMP_NUM_THREADS" in environment:  # OpenMP read it before the fork.
        sys.modules["torch"].set_num_threads(int(environment["OMP_NUM_THREADS"]))
    sys.argv[1:] = arguments
    sys.modules.pop(module, None)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _keep_only(fds):
    """Gives each descriptor in `fds` its key as its number, and closes all others but stdin."""
    clear = max(fds) + 1
    for number, copy in {n: fcntl.fcntl(fd, fcntl.F_DUPFD, clear) for n, fd in fds.items()}.items():
        os.dup2(copy, number)
    for fd in {int(path.name) for path in Path("/dev/fd").iterdir()} - {0, *fds}:
        with suppress(OSError):  # The listing had a descriptor of its own.
            os.close(fd)


def _preload(modules):
    """Our own modules read the environment on import, so each child imports them again."""
    for module in modules:
        import_module(module)
    for name in [name for name in sys.modules if name.partition(".")[0] in OUR_PACKAGES]:
        del sys.modules[name]


if __name__ == "__main__":
    _preload(sys.argv[2:])
    _serve(socket.socket(fileno=int(sys.argv[1])))
