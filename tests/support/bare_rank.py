"""A rank of a `Bare` cluster: the real one, with two signals that stall its engine.

Python runs a signal's handler on the main thread, which in a rank is the engine's.
"""

import os
import signal
import threading

DEADLOCK = signal.SIGUSR1  # The engine sleeps for ever.
SPIN = signal.SIGUSR2  # The engine burns CPU until this signal comes again.


def install_stalls():
    spinning = False

    def spin(*_):
        nonlocal spinning
        spinning = not spinning
        while spinning:
            pass

    signal.signal(DEADLOCK, lambda *_: threading.Event().wait())
    signal.signal(SPIN, spin)


def stop_threads_preempting_each_other():
    """With more ranks than cores, an all-reduce otherwise costs twice the CPU, most of it in gloo's I/O
    thread. Threads that start later inherit the policy."""
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


if __name__ == "__main__":
    from workers.engine.main import main

    install_stalls()
    stop_threads_preempting_each_other()
    main()
