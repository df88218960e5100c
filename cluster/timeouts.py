"""The intervals and timeouts by which the parts of a cluster watch each other, in seconds.

BATON_TIME_SCALE multiplies them, so that a test of a failure need not wait as long as production does. Every
process of a cluster must have the same scale.
"""

import os

SCALE = float(os.environ.get("BATON_TIME_SCALE", "1"))

HEARTBEAT_S = 0.5 * SCALE
# The control plane drops a worker that has sent no heartbeat for this long.
SILENCE_LIMIT_S = 15.0 * SCALE
SWEEP_S = 0.5 * SCALE
# How long a worker may take to appear before the control plane asks why, and how often it asks again.
PLACING_S = 4.0 * SCALE

BUSY_REPORT_S = 0.25 * SCALE
IDLE_REPORT_S = 1.0 * SCALE
COUNTERS_EVERY_S = 5.0 * SCALE
ROUTER_SILENCE_S = 5 * IDLE_REPORT_S
# A new control plane has heard from every worker and router by then.
SETTLING_S = 4 * HEARTBEAT_S

# A worker drops a request that its router has not renewed for this long.
LEASE_S = 30.0 * SCALE
TICK_S = 1.0 * SCALE
# Moving a request costs a recomputation, so a draining worker first gets most of its grace period to finish.
MOVE_AFTER_S = 8.0 * SCALE
# Bounds the transfer of one KV chunk. Time spent waiting for a buffer does not count.
TRANSFER_TIMEOUT_S = 20.0 * SCALE

# gRPC answers pings without the interpreter, so only a frozen or unreachable peer misses them.
PING_EVERY_S = 1.5 * SCALE
PING_TIMEOUT_S = 4.5 * SCALE
CONNECT_TIMEOUT_S = 5.0 * SCALE
# This is below the ping timeout, so that a frozen worker is gone before its requests are placed again.
FROZEN_LIMIT_S = 3.5 * SCALE
WATCHDOG_SAMPLE_S = 0.25 * SCALE
# How long a CPU worker's engine may stand still while its ranks use no CPU.
STUCK_LIMIT_S = 5.0 * SCALE
# An idle engine wakes this often, to expire leases and to show the watchdog that it lives.
ENGINE_WAKE_S = 1.0 * SCALE

# How long running requests get to finish after a signal, and on a worker that its pool no longer wants.
SHUTDOWN_GRACE_S = 10.0 * SCALE
LEAVING_GRACE_S = 30.0 * SCALE
