"""Where a request's text is worked on: on the event loop if it is small, else on a thread.

Huge jobs have a thread to themselves, so ordinary ones never wait behind them and only one at a time takes
the memory that tokenising it needs. Each lane's queue is bounded by the size of its jobs.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from router.inputs.budget import Budget

T = TypeVar("T")

INLINE_CHARS = 1024  # Up to here, tokenising costs about as much as handing it to a thread.
HUGE_CHARS = 256 * 1024
ORDINARY_THREADS = 2
QUEUED_CHARS = 64 * 2**20  # in each lane


class TokenizerPool:
    def __init__(self) -> None:
        self._ordinary = BoundedExecutor(ORDINARY_THREADS, QUEUED_CHARS, "prompts waiting to be tokenised")
        self._huge = BoundedExecutor(1, QUEUED_CHARS, "huge prompts waiting to be tokenised")

    async def run(self, chars: int, job: Callable[[], T]) -> T:
        """Raises `Overloaded` at once if the lane is full. A job whose caller leaves first never starts."""
        if chars <= INLINE_CHARS:
            return job()
        return await (self._huge if chars > HUGE_CHARS else self._ordinary).run(chars, job)


class BoundedExecutor:
    """Threads, behind a queue that holds jobs of `capacity` in total size."""

    def __init__(self, threads: int, capacity: int, what: str) -> None:
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="router")
        # Jobs wait here rather than in the executor, whose queue would keep a cancelled one's text.
        self._turns = asyncio.Semaphore(threads)
        self._budget = Budget(capacity, what)

    async def run(self, size: int, job: Callable[[], T]) -> T:
        self._budget.take(size)
        try:
            await self._turns.acquire()
            running = asyncio.get_running_loop().run_in_executor(self._threads, job)
            running.add_done_callback(self._end_turn)
            return await asyncio.shield(running)
        finally:
            self._budget.give_back(size)

    def _end_turn(self, running: asyncio.Future) -> None:
        self._turns.release()
        running.exception()  # Or asyncio would log the refusal of a request whose client has left.
