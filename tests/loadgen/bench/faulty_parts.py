"""Parts that go wrong. A part's process imports this module, so it imports little."""

import socket
import subprocess
import threading

from loadgen.bench.engine.suite import Finding


def crashes(save):
    save(Finding("before", {}))
    raise RuntimeError("the card fell off the bus")


def hangs(save, port):
    child = subprocess.Popen(["sleep", "600"])
    save(Finding("child", {"pid": child.pid}))
    socket.create_connection(("127.0.0.1", int(port))).close()
    threading.Event().wait()
