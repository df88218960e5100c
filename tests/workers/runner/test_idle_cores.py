"""Neighbours are real processes, because a board's locks belong to a process."""

import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import torch

from tests.support.checkpoints import tiny_checkpoint
from tests.support.runner_driver import generate, poisoned_runner, random_prompts
from workers.kernels.cpu.library import native
from workers.runner.idle_cores import BusyBoard, IdleCores

HOLD_A_BYTE = """
import fcntl, os, sys
file = os.open(sys.argv[1], os.O_RDWR)
fcntl.lockf(file, fcntl.LOCK_EX, 1, 5)
os.pwrite(file, bytes([int(sys.argv[2])]), 5)
print(flush=True)
input()
"""


@pytest.fixture
def board(tmp_path):
    threads, board = torch.get_num_threads(), BusyBoard(tmp_path / "board")
    board.claim()
    torch.set_num_threads(2)
    yield board
    native.share_cores(0, 0, 0, 0, 0)
    torch.set_num_threads(threads)


@contextmanager
def busy_neighbour(tmp_path, ranks):
    command = [sys.executable, "-c", HOLD_A_BYTE, tmp_path / "board", str(ranks)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as neighbour:
        neighbour.stdout.readline()
        yield
        neighbour.kill()


@pytest.mark.parametrize(("ranks", "threads"), [(1, 4), (3, 2), (7, 2)])
def test_a_rank_takes_what_busy_ranks_leave_and_all_that_a_dead_one_had(board, tmp_path, ranks, threads):
    cores = IdleCores(board, cores=8, ranks=1)
    with busy_neighbour(tmp_path, ranks):
        cores.use(busy=True)
        assert torch.get_num_threads() == threads
        cores.use(busy=False)
        assert sum(board.bytes[:]) == ranks
    cores.use(busy=True)
    assert torch.get_num_threads() == 8


def test_cores_that_come_and_go_within_steps_change_no_answer(board, tmp_path):
    runner, prompts = poisoned_runner(tiny_checkpoint(tmp_path / "model")), random_prompts(100, 70, 90)
    expected, done = generate(runner, prompts, 20, chunk=40), threading.Event()
    torch.set_num_threads(1)
    IdleCores(board, cores=3, ranks=1).follow_within_steps()

    def flicker():
        while not done.wait(0.0002):
            board.bytes[5] = (board.bytes[5] + 1) % 4

    threading.Thread(target=flicker).start()
    try:
        assert generate(runner, prompts, 20, chunk=40) == expected
    finally:
        done.set()
