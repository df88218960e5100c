import asyncio
import threading

import pytest

from cluster.errors import Overloaded
from router.inputs.tokenizer_pool import HUGE_CHARS, QUEUED_CHARS, TokenizerPool


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


async def test_huge_jobs_delay_no_ordinary_one_and_their_queue_is_bounded(gate):
    pool = TokenizerPool()
    huge = [asyncio.create_task(pool.run(QUEUED_CHARS // 8, gate.wait)) for _ in range(8)]
    await asyncio.sleep(0)
    with pytest.raises(Overloaded, match="huge prompts"):
        await pool.run(HUGE_CHARS + 1, gate.wait)
    assert await pool.run(HUGE_CHARS, lambda: "done") == "done"
    gate.set()
    await asyncio.gather(*huge)
    assert await pool.run(QUEUED_CHARS, lambda: "room again") == "room again"


async def test_a_job_whose_caller_left_never_runs_and_one_under_way_keeps_its_thread(gate):
    pool, ran = TokenizerPool(), []

    def slow():
        gate.wait()
        ran.append("slow")

    jobs = [asyncio.create_task(pool.run(HUGE_CHARS + 1, job)) for job in (slow, lambda: ran.append("left"))]
    await asyncio.sleep(0)
    for job in reversed(jobs):
        job.cancel()
    await asyncio.wait(jobs)
    gate.set()
    await pool.run(HUGE_CHARS + 1, lambda: ran.append("next"))
    assert ran == ["slow", "next"]
