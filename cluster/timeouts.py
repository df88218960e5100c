"""The intervals and timeouts by which the parts of a cluster watch each other, in seconds.

BATON_TIME_SCALE multiplies them, so that a test of a failure need not wait as long as production does. A
scale below 1 leaves alone the deadlines that a healthy process could miss on a busy machine. Each process
inherits the variable from the command that started Ray on its node, and all nodes need the same value.
"""

import os
from contextlib import suppress

TIME_SCALE_VARIABLE = "BATON_TIME_SCALE"
MIN_SCALE, MAX_SCALE = 0.1, 10.0


def _read_scale() -> float:
    text = os.environ.get(TIME_SCALE_VARIABLE) or "1"
    with suppress(ValueError):
        if MIN_SCALE <= float(text) <= MAX_SCALE:
            return float(text)
    # This runs on import, before any command can turn a BatonError into one line.
    raise SystemExit(
        f"baton: {TIME_SCALE_VARIABLE} must be a number from {MIN_SCALE:g} to {MAX_SCALE:g}, not {text!r}; "
        "unset it to use the normal timeouts"
    )


_SCALE = _read_scale()
_DEADLINE_SCALE = max(1.0, _SCALE)

HEARTBEAT_S = 0.5 * _SCALE
# The control plane drops a worker that has sent no heartbeat for this long.
SILENCE_LIMIT_S = 15.0 * _DEADLINE_SCALE
SWEEP_S = 0.5 * _SCALE
# How long a worker may take to appear before the control plane asks why, and how often it asks again.
PLACING_S = 4.0 * _SCALE

# How often a router reports to the control plane, and how long the control plane counts a silent router.
BUSY_REPORT_S = 0.25 * _SCALE
IDLE_REPORT_S = 1.0 * _SCALE
COUNTERS_EVERY_S = 5.0 * _SCALE
ROUTER_SILENCE_S = 5 * IDLE_REPORT_S
# A new control plane waits this long to hear from every worker and router before it acts.
SETTLING_S = 4 * HEARTBEAT_S

# A worker drops a request that its router has not renewed for this long.
LEASE_S = 30.0 * _DEADLINE_SCALE
TICK_S = 1.0 * _SCALE
# Moving a request costs a recomputation, so a draining worker first gets most of its grace period to finish.
MOVE_AFTER_S = 8.0 * _SCALE
# The transfer of one KV chunk may take this long. Time spent waiting for a buffer does not count.
TRANSFER_TIMEOUT_S = 20.0 * _DEADLINE_SCALE
# A new worker waits this long for its next connection to a peer, and then takes requests without it.
PEER_WAIT_S = 10.0 * _DEADLINE_SCALE
# How often a worker looks after its connections, and how soon it repeats an attempt that failed.
TEND_EVERY_S = 1.0 * _SCALE
REDIAL_S = 5.0 * _SCALE
# How long two workers leave NCCL alone after it first failed to connect them.
NCCL_RETRY_S = 60.0 * _DEADLINE_SCALE
# A connection that has carried no KV for this long is idle.
IDLE_CONNECTION_S = 60.0 * _SCALE

# gRPC answers pings without the interpreter, so only a frozen or unreachable peer misses them.
PING_EVERY_S = 1.5 * _DEADLINE_SCALE
PING_TIMEOUT_S = 4.5 * _DEADLINE_SCALE
CONNECT_TIMEOUT_S = 5.0 * _DEADLINE_SCALE
# This is below the ping timeout, so that a frozen worker is gone before its requests are placed again.
FROZEN_LIMIT_S = 3.5 * _SCALE
# This never scales: the system counts CPU time in 10 ms ticks, which would swamp a shorter sample.
WATCHDOG_SAMPLE_S = 0.25
# How long a CPU worker's engine may stand still while its ranks use no CPU.
STUCK_LIMIT_S = 5.0 * _SCALE
# An idle engine wakes this often, to expire leases and to show the watchdog that it is alive.
ENGINE_WAKE_S = 1.0 * _SCALE

# A request waits this long to learn what the disk tier has, and for the next of its pages to be read.
DISK_LOOKUP_S = 0.25 * _DEADLINE_SCALE
DISK_STALL_S = 2.0 * _DEADLINE_SCALE
# How long a slow disk is left alone, and how often a failing one is logged.
DISK_RETRY_S = 60.0 * _SCALE

# How long running requests get to finish after a signal, and on a worker that its pool no longer wants.
SHUTDOWN_GRACE_S = 10.0 * _SCALE
LEAVING_GRACE_S = 30.0 * _SCALE
