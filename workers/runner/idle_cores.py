"""Lets CPU workers that share a machine use the cores that their idle neighbours leave.

Each worker has a byte in a small file that all of the user's workers map. It holds the worker's number of
ranks while they compute, and 0 otherwise. A rank takes an equal part of the cores among the busy ranks, but
never less than its own share. torch follows that from step to step, and a CPU replay even within a step.
"""

import ctypes
import fcntl
import logging
import mmap
import os
import tempfile
from pathlib import Path

import torch

log = logging.getLogger(__name__)

MAX_WORKERS = 128


class BusyBoard:
    """A worker locks its byte for as long as it lives, which shows whether a busy byte is only left over."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if os.fstat(self._file).st_uid != os.getuid():
            raise PermissionError(f"{path} belongs to another user")
        os.ftruncate(self._file, MAX_WORKERS)
        self.bytes = mmap.mmap(self._file, MAX_WORKERS)
        self._own: int | None = None

    def claim(self) -> None:
        self._own = next((place for place in range(MAX_WORKERS) if self._clear_if_free(place)), None)
        if self._own is None:
            raise OSError(f"this machine has over {MAX_WORKERS} workers")

    def mark(self, ranks: int) -> None:
        if self._own is None or self.bytes[self._own] == ranks:
            return
        self.bytes[self._own] = ranks
        for place, busy in enumerate(self.bytes[:] if ranks else ()):
            if busy and place != self._own and self._clear_if_free(place):
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, place)

    def _clear_if_free(self, place: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
        except OSError:
            return False
        self.bytes[place] = 0
        return True


class IdleCores:
    """Only the engine's thread may use it, because OpenMP keeps a number of threads for each thread."""

    def __init__(self, board: BusyBoard, cores: int, ranks: int) -> None:
        self._board, self._cores, self._ranks = board, cores, ranks
        self._share = torch.get_num_threads()

    def use(self, busy: bool) -> None:
        self._board.mark(self._ranks if busy else 0)
        threads = max(self._share, self._cores // max(self._ranks, sum(self._board.bytes[:])))
        if busy and threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def follow_within_steps(self) -> None:
        from workers.kernels.cpu.library import native

        address = ctypes.addressof(ctypes.c_char.from_buffer(self._board.bytes))
        native.share_cores(address, MAX_WORKERS, self._cores, self._share, self._ranks)


def idle_cores(cores: int, rank: int, ranks: int, *, compiled: bool) -> IdleCores | None:
    """Returns None, and the rank keeps to its share, if the file cannot be used."""
    try:
        board = BusyBoard(Path(tempfile.gettempdir(), f"baton-cores-{os.getuid()}"))
        if not rank:
            board.claim()
    except OSError as error:
        log.warning("idle workers' cores will stay unused: %s", error)
        return None
    lender = IdleCores(board, cores, ranks)
    if compiled:
        lender.follow_within_steps()
    return lender
