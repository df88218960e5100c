"""The tokenizer pool: short prompts are prepared on the event loop, and longer ones on threads.

Huge jobs have a thread of their own, so ordinary jobs never wait behind them, and only one huge job at a time
uses memory for tokenising. Each of the two queues is bounded by the total size of its jobs.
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
QUEUED_CHARS = 64 * 2**20  # in each queue


class TokenizerPool:
    def __init__(self) -> None:
        self._ordinary = BoundedExecutor(ORDINARY_THREADS, QUEUED_CHARS, "prompts waiting to be tokenised")
        self._huge = BoundedExecutor(1, QUEUED_CHARS, "huge prompts waiting to be tokenised")

    async def run(self, chars: int, job: Callable[[], T]) -> T:
        """Raises `Overloaded` at once if the queue is full. A job cancelled while queued never runs."""
        if chars <= INLINE_CHARS:
            return job()
        return await (self._huge if chars > HUGE_CHARS else self._ordinary).run(chars, job)


class BoundedExecutor:
    """A thread pool whose jobs, queued or running, may total `capacity` in size."""

    def __init__(self, threads: int, capacity: int, what: str) -> None:
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="router")
        # Jobs wait here rather than in the executor, whose queue would keep a cancelled job's text alive.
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
        running.exception()  # Retrieve any error, or asyncio would log it when the caller has left.
