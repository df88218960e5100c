"""Chaos against stand-in processes: which ones it signals, and which problems it reports."""

import asyncio
import os
import subprocess
from array import array
from collections import Counter
from contextlib import suppress
from time import perf_counter

import psutil
import pytest

from loadgen.errors import LoadError
from loadgen.records import Record
from loadgen.soak.chaos import Chaos, Fault, schedule
from protos.admin_pb2 import ClusterStatus, WorkerStatus


class FakeCluster:
    """Two workers, each a sleeping child of this process. `recover` is called with one that failed."""

    def __init__(self):
        self.started, self.listed, self.recover = [], {}, self.replace
        self.add()
        self.add()

    def add(self):
        self.started.append(psutil.Popen(["sleep", "600"]))
        self.listed[f"decode-{len(self.started)}"] = self.started[-1]

    def replace(self, name):
        with suppress(psutil.NoSuchProcess):
            self.listed.pop(name).kill()
        self.add()

    async def status(self):
        for name, process in list(self.listed.items()):
            if process.poll() is not None or process.status() == psutil.STATUS_STOPPED:
                self.recover(name)
        state = {"role": "decode", "state": "ready", "tp": 1, "running": 1}
        return ClusterStatus(
            workers=[WorkerStatus(id=n, pids=[p.pid], **state) for n, p in self.listed.items()]
        )


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr("loadgen.soak.chaos.POLL_S", 0.01)
    cluster = FakeCluster()
    yield cluster
    for process in cluster.started:
        if process.poll() is None:
            process.kill()
            process.wait()


async def inject_faults(cluster, root=None):
    """One kill and one freeze."""
    chaos = Chaos(root or os.getpid(), seed=0, count=2, duration_s=0.01)
    task = asyncio.create_task(chaos.run(cluster, perf_counter()))
    while not chaos.done:
        if (await asyncio.wait([task], timeout=0.01))[0]:
            task.result()
    task.cancel()
    return chaos


def test_the_schedule_follows_the_seed_and_is_even():
    def plan(seed):
        return list(schedule(seed, 20, 1200, ["decode", "prefill"]))

    assert plan(1) == plan(1) != plan(2)
    assert list(Counter((fault.kind, fault.role) for fault in plan(1)).values()) == [5] * 4
    assert [int(fault.due_s // 60) for fault in plan(1)] == list(range(20))


async def test_a_cluster_that_recovers_has_no_problem(cluster):
    chaos = await inject_faults(cluster)
    assert sorted(fault.kind for fault in chaos.faults) == ["freeze", "kill"]
    assert not chaos.problems and len(cluster.started) == 4


async def test_a_process_outside_the_cluster_is_never_signalled(cluster):
    with pytest.raises(LoadError, match="not a process that this soak started"):
        await inject_faults(cluster, root=cluster.started[0].pid)
    assert not any(p.poll() is not None or p.status() == psutil.STATUS_STOPPED for p in cluster.started)


@pytest.mark.parametrize(
    ("recover", "check", "cause"),
    [
        (lambda cluster, name: cluster.listed.pop(name), "recovery", "was not replaced"),
        (
            lambda cluster, name: [cluster.replace(n) for n in list(cluster.listed)],
            "recovery",
            "no fault was aimed",
        ),
        (lambda cluster, name: (cluster.listed.pop(name), cluster.add()), "processes", "outlived decode-"),
    ],
)
async def test_each_planted_fault_is_named(cluster, monkeypatch, recover, check, cause):
    monkeypatch.setattr("loadgen.soak.chaos.EXIT_LIMIT_S", 0.3)
    monkeypatch.setattr("loadgen.soak.chaos.RECOVERY_LIMIT_S", 0.3 if "replaced" in cause else 60)
    cluster.recover = lambda name: name in cluster.listed and recover(cluster, name)
    assert cause in (await inject_faults(cluster)).problems[check]


async def test_a_process_that_outlives_the_cluster_is_named_and_ended(monkeypatch):
    monkeypatch.setattr("loadgen.soak.chaos.EXIT_LIMIT_S", 0)
    with subprocess.Popen(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE) as root:
        orphan = int(root.stdout.readline())
        chaos = Chaos(root.pid, 0, 1, 1)
        chaos.note_processes()
        root.kill()
        root.wait()
        await chaos.sweep()
        assert root.stdout.read() == b""  # The orphan held this pipe.
    assert chaos.problems == {"processes": f"process {orphan} outlived the cluster"}


def test_only_waits_that_overlap_a_fault_are_attributed_to_it():
    chaos = Chaos(os.getpid(), 0, 1, 1)
    chaos.faults.append(fault := Fault(100, "freeze", "decode-1", [0], 1, True, noticed_s=4))
    chaos.observe(Record(0, sent=50, chunks=array("d", [70, 99, 100.25, 105.25, 106, 140])), canary=True)
    chaos.observe(Record(0, sent=101, chunks=array("d", [107, 108])), canary=True)
    assert (fault.longest_pause_s, fault.longest_first_token_s, fault.canaries) == (5, 6, 1)
