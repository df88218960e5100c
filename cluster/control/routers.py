"""The control plane's record of the routers' queues, and its copy of the cluster's aggregated counters."""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

import grpc
from grpc.aio import ServicerContext as Context

from cluster.control.aggregation import CounterAggregator, series_key
from cluster.timeouts import ROUTER_SILENCE_S, SETTLING_S
from protos.routers_pb2 import PendingRequests, RouterModels, RouterReply, RouterReport, RouterState
from protos.routers_pb2_grpc import RoutersServicer, add_RoutersServicer_to_server

RETIRE_AFTER_S = 3600.0
SCALING_DECISIONS = "baton_scaling_decisions_total"
ROLE_SWITCHES = "baton_role_switches_total"


class RouterRegistry(RoutersServicer):
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._id = f"control-{secrets.token_hex(6)}"
        self._clock = clock
        self._settled_at = time.monotonic() + SETTLING_S
        self._routers: dict[str, RouterState] = {}
        self._heard_at: dict[str, float] = {}
        self._aggregator = CounterAggregator()
        self._decisions: Counter[str] = Counter()

    def attach(self, server: grpc.aio.Server) -> None:
        add_RoutersServicer_to_server(self, server)

    def pending_by_role(self) -> dict[str, PendingRequests]:
        """Sums the live routers' pending requests. A role that has none reads as zero."""
        sums: dict[str, PendingRequests] = defaultdict(PendingRequests)
        for router in self._live_routers():
            for role, pending in router.pending_by_role.items():
                sums[role].requests += pending.requests
                sums[role].prompt_tokens += pending.prompt_tokens
        return sums

    def models(self) -> list[RouterModels]:
        return [router.models for router in self._live_routers()]

    def count_worker(self, worker_id: str, role: str, counters: Mapping[str, float]) -> None:
        self._heard_at[worker_id] = self._clock()
        self._aggregator.record_worker(worker_id, role, counters)

    def count_scaling(self, role: str, direction: str) -> None:
        """`direction` is "up" or "down"."""
        self._decisions[series_key(SCALING_DECISIONS, {"role": role, "direction": direction})] += 1

    def count_role_switches(self, switches: int) -> None:
        self._decisions[ROLE_SWITCHES] += switches

    async def Exchange(self, report: RouterReport, context: Context) -> RouterReply:
        return self.exchange(report)

    def exchange(self, report: RouterReport) -> RouterReply:
        state = report.state
        self._routers.pop(state.id, None)
        self._heard_at[state.id] = self._clock()
        if not report.deregister:
            self._routers[state.id] = state
        self._aggregator.merge(report.counters)
        self._aggregator.record(state.id, report.totals.series)
        reply = RouterReply(control_plane_id=self._id, routers=self._live_routers())
        reply.settled = time.monotonic() >= self._settled_at
        if report.HasField("counters"):
            self._aggregator.record(self._id, self._decisions)
            self._retire_silent_sources()
            reply.counters.CopyFrom(self._aggregator.counters)
        return reply

    def _live_routers(self) -> list[RouterState]:
        oldest = self._clock() - ROUTER_SILENCE_S
        self._routers = {id: state for id, state in self._routers.items() if self._heard_at[id] >= oldest}
        return list(self._routers.values())

    def _retire_silent_sources(self) -> None:
        now = self._heard_at[self._id] = self._clock()
        # A source that is known only from a router's copy counts as silent from when it was first seen here.
        silent = [
            source
            for source in self._aggregator.counters.sources
            if now - self._heard_at.setdefault(source, now) > RETIRE_AFTER_S
        ]
        if silent:
            self._aggregator.retire(silent)
            for source in silent:
                del self._heard_at[source]
