"""Pausing and ending servers, with real processes."""

import shlex
import subprocess
import sys

import psutil
import pytest

from loadgen.bench import servers as servers_module
from loadgen.bench.servers import ServersUnderTest
from loadgen.errors import LoadError
from tests.support.live import eventually, survivors

# A server with a child in a session of its own, as a worker's ranks are.
PEER = """
import asyncio, subprocess, sys
from tests.support.mock_server import Mock

async def main():
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    async with Mock(baton=False).serve(int(sys.argv[1])):
        await asyncio.Event().wait()

asyncio.run(main())
"""
# A Baton cluster that answers at once, but whose second worker appears only at the third look.
SLOW_BATON = """
import asyncio, sys
from tests.support.mock_server import Mock

class SlowBaton(Mock):
    looks = 0

    def _status(self):
        status, self.looks = super()._status(), self.looks + 1
        status.pools.add(target_workers=2)
        if self.looks < 3:
            del status.workers[1]
        else:
            print("whole", flush=True)
        return status

async def main():
    async with SlowBaton().serve(int(sys.argv[1])):
        await asyncio.Event().wait()

asyncio.run(main())
"""
PAUSER = """
import subprocess, time
from loadgen.clients.process_tree import ProcessTree

server = subprocess.Popen(["sleep", "600"], start_new_session=True)
tree = ProcessTree(server.pid)
tree.pause()
print(server.pid, flush=True)
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(servers_module, "SETTLE_S", 0)
    monkeypatch.setattr(servers_module, "PROBE_INTERVAL_S", 0.02)


def all_paused(processes):
    return all(process.status() == psutil.STATUS_STOPPED for process in processes)


def test_a_peer_runs_only_in_its_turn_and_ends_with_the_benchmark(tmp_path):
    before = psutil.Process().children(recursive=True)
    with pytest.raises(KeyboardInterrupt), ServersUnderTest(print) as servers:
        with servers.starting_peers({"mock": shlex.join([sys.executable, "-c", PEER, "{port}"])}, tmp_path):
            pass
        started = [each for each in psutil.Process().children(recursive=True) if each not in before]
        tree = [each for each in started if each.name() != "sh"]
        assert len(tree) == 2
        eventually(lambda: all_paused(tree))
        with servers.turn("mock"):
            assert not any(all_paused([process]) for process in tree)
        eventually(lambda: all_paused(tree))
        raise KeyboardInterrupt
    eventually(lambda: not survivors(started))


def test_a_baton_peer_is_not_paused_until_all_its_workers_are_ready(tmp_path):
    with ServersUnderTest(print) as servers:
        command = shlex.join([sys.executable, "-c", SLOW_BATON, "{port}"])
        with servers.starting_peers({"baton": command}, tmp_path):
            pass
        with servers.turn("baton"):  # Leaving the turn fails if the workers differ from those first seen.
            pass
    assert "whole" in (tmp_path / "baton.log").read_text()


def test_a_killed_benchmark_leaves_no_paused_server():
    with subprocess.Popen([sys.executable, "-c", PAUSER], stdout=subprocess.PIPE) as benchmark:
        server = psutil.Process(int(benchmark.stdout.readline()))
        eventually(lambda: all_paused([server]))
        benchmark.kill()
    eventually(lambda: not survivors([server]))


@pytest.mark.parametrize(
    ("command", "words"),
    [("sh -c 'exit 3'", r"ended with status 3: see .*a\.log"), ("/no/such/program", "cannot start a")],
)
def test_a_peer_that_cannot_start_is_reported(tmp_path, command, words):
    with (
        pytest.raises(LoadError, match=words),
        ServersUnderTest(print) as servers,
        servers.starting_peers({"a": command}, tmp_path),
    ):
        pass
