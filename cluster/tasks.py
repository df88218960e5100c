"""Background tasks that must outlive a bug in one of their turns."""

import asyncio
import logging
from collections.abc import Awaitable, Callable


async def repeat(job: Callable[[], Awaitable[None]], pause_s: float, log: logging.Logger) -> None:
    """Runs `job` until cancelled, with a pause after each run. A failure is logged, and ends one run."""
    while True:
        try:
            await job()
        except Exception:
            log.exception("%s failed, and will be tried again", job.__name__)
        await asyncio.sleep(pause_s)
