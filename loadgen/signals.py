"""How the load tools stop on a signal. They end in an orderly way, so what they measured is still written."""

import asyncio
import signal
from collections.abc import Callable, Coroutine

INTERRUPTED = 130  # the exit status after a signal


def call_on_signal(callback: Callable[[], object]) -> None:
    """The running loop calls `callback` on Ctrl-C or SIGTERM, in place of any earlier callback."""
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, callback)


def stop_on_signal() -> asyncio.Event:
    """Returns an event that Ctrl-C or SIGTERM sets."""
    stop = asyncio.Event()
    call_on_signal(stop.set)
    return stop


def interrupt_on_signal() -> None:
    """For code with no event loop: SIGTERM and a hang-up raise `KeyboardInterrupt`, as Ctrl-C does."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
        signal.signal(number, signal.default_int_handler)


async def until(stop: asyncio.Event | None, work: Coroutine[None, None, None]) -> None:
    """Runs `work`, and cancels it if `stop` is set first."""
    task, stopped = asyncio.create_task(work), asyncio.create_task((stop or asyncio.Event()).wait())
    try:
        await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        stopped.cancel()
        await asyncio.wait([task, stopped])
    if not task.cancelled():
        task.result()
