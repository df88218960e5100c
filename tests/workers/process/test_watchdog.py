"""A dead worker is given up, and a slow one never is."""

import itertools
import subprocess
import sys

import psutil
import pytest

from cluster.config.settings import Settings
from cluster.errors import Unavailable
from cluster.timeouts import WATCHDOG_SAMPLE_S
from tests.support.live import eventually, survivors
from workers.process.ranks import Placement, rank_environment
from workers.process.watchdog import ON_CPU, ON_GPU, Vitals, Watchdog, read_vitals

# What a rank did during one sample: the share of a core that it used, and how it was found.
WORKING, IDLE = (1, {"runnable": True}), (0, {})
STARVED, STOPPED, TICKING = (0, {"runnable": True}), (0, {"stopped": True}), (0.04, {})


def verdict(*ranks, turning=False, loading=False, timeouts=ON_CPU):
    """Repeats each rank's samples for up to 500 s. Returns when and why the worker was given up, or None."""
    dog, cpu_s = Watchdog(len(ranks), timeouts), [0.0] * len(ranks)
    cycles = zip(*map(itertools.cycle, ranks), strict=True)
    for number, samples in enumerate(itertools.islice(cycles, int(500 / WATCHDOG_SAMPLE_S))):
        cpu_s = [
            before + share * WATCHDOG_SAMPLE_S for before, (share, _) in zip(cpu_s, samples, strict=True)
        ]
        vitals = [Vitals(cpu, **found) for cpu, (_, found) in zip(cpu_s, samples, strict=True)]
        try:
            dog.check(None if loading else 1 + turning * int(number * WATCHDOG_SAMPLE_S), vitals)
        except Unavailable as error:
            return number * WATCHDOG_SAMPLE_S, str(error)
    return None


@pytest.mark.parametrize("state", [{}, {"turning": True}, {"loading": True}, {"timeouts": ON_GPU}])
def test_a_frozen_rank_is_named_whatever_the_others_do(state):
    seconds, cause = verdict([WORKING], [STOPPED], **state)
    assert seconds <= 4 and "rank 1 was frozen" in cause


@pytest.mark.parametrize("samples", [[IDLE], [IDLE, TICKING], [IDLE] * 19 + [STARVED]])
def test_an_engine_that_neither_turns_nor_works_is_stuck(samples):
    seconds, cause = verdict(samples, [IDLE])
    assert seconds <= 6 and "stuck" in cause


@pytest.mark.parametrize(
    "samples",
    [[WORKING], [STARVED], [STARVED, IDLE], [IDLE] * 16 + [WORKING], [STOPPED] * 12 + [(0.05, STOPPED[1])]],
    ids=["computing", "starved", "paging", "pausing", "throttled by signals"],
)
def test_a_slow_step_is_not_a_death(samples):
    assert verdict([IDLE], samples) is None


def test_an_idle_or_loading_worker_is_left_alone():
    assert verdict([IDLE], turning=True) is None
    assert verdict([IDLE], loading=True) is None


def test_a_gpu_may_be_waited_for_but_not_for_ever():
    assert verdict([IDLE], timeouts=ON_GPU)[0] == ON_GPU.resting_s
    assert verdict([WORKING], timeouts=ON_GPU) == (120, "its engine did not finish a step in 120 s")


def test_vitals_tell_sleep_from_a_working_child_and_from_a_stop():
    script = "import subprocess, sys; input(); subprocess.run([sys.executable, '-c', 'while True: pass'])"
    rank = psutil.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE)
    try:
        eventually(lambda: not read_vitals(rank.pid, thorough=True).runnable)
        rank.stdin.write(b"\n")
        rank.stdin.close()
        eventually(lambda: rank.children() and not read_vitals(rank.pid, thorough=False).runnable)
        assert read_vitals(rank.pid, thorough=True).runnable
        rank.suspend()
        eventually(lambda: read_vitals(rank.pid, thorough=False).stopped)
    finally:
        for process in [*rank.children(), rank]:
            process.kill()
        rank.wait()
    assert read_vitals(rank.pid, thorough=True) == Vitals(0)


def test_a_frozen_rank_does_not_outlive_its_supervisor():
    script = (
        "from cluster.config.settings import Settings; from workers.process.ranks import *\n"
        "ranks = RankProcesses('decode', Settings(), Placement('127.0.0.1', ['cpu'], 1))\n"
        "print(ranks.pids[0], flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as supervisor:
        rank = psutil.Process(int(supervisor.stdout.readline()))
        rank.suspend()
        eventually(lambda: rank.status() == psutil.STATUS_STOPPED)
        supervisor.kill()
    try:
        eventually(lambda: not survivors([rank]))
    finally:
        if survivors([rank]):
            rank.kill()


def test_a_rank_cannot_inherit_settings_that_let_nccl_end_it(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    environment = rank_environment(Settings(), Placement("127.0.0.1", ["cuda:0"], 1))
    assert (
        environment["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == environment["TORCH_NCCL_ENABLE_MONITORING"] == "0"
    )
    assert environment["NCCL_SOCKET_IFNAME"] == "=lo"
