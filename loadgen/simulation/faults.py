"""Faults in a simulated cluster. Each is noticed after the delay that a real cluster takes."""

from cluster.timeouts import FROZEN_LIMIT_S, SETTLING_S, SWEEP_S
from loadgen.simulation.cluster import SimulatedCluster
from loadgen.simulation.worker import SimulatedWorker


class Faults:
    """Each fault begins now. A worker that is lost is replaced after the cluster's `startup_s`."""

    def __init__(self, cluster: SimulatedCluster) -> None:
        self._clock, self._pools = cluster.clock, cluster.pools
        cluster.keep_pools_at_size()

    def kill(self, worker: SimulatedWorker) -> None:
        """Its streams end at once, but it stays listed a little longer."""
        worker.end()
        self._clock.after(SWEEP_S, self._pools.unlist, worker)

    def freeze(self, worker: SimulatedWorker) -> None:
        """It goes silent with its streams open, until its watchdog ends it."""
        worker.left_at = self._clock.now
        self._clock.after(FROZEN_LIMIT_S, self.kill, worker)

    def drain(self, worker: SimulatedWorker) -> None:
        self._pools.drain(worker.member)

    def cut_streams(self, worker: SimulatedWorker) -> None:
        """The worker lives on, and each router connects to it again."""
        worker.cut_streams()

    def fail_transfer(self, worker: SimulatedWorker) -> None:
        """The next chunk of KV to or from the worker is lost."""
        worker.port.fails_next = True

    def restart_control_plane(self, late: SimulatedWorker) -> None:
        """The new control plane publishes its first list before it has heard from `late`."""
        self._pools.restart_control_plane({late.member.id})
        self._clock.after(SETTLING_S, self._pools.hear_from, late.member.id)
