"""The text of `/metrics`: the aggregated counters, and gauges from what workers and routers report."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from cluster.autoscaling.policy import ANY_POOL
from cluster.config.settings import Settings
from cluster.control.aggregation import series_key
from cluster.control.counters import Counters
from cluster.control.routers import ROLE_SWITCHES, SCALING_DECISIONS
from protos.control_pb2 import Snapshot
from protos.routers_pb2 import RouterState
from router.metrics.reporter import CPU_SECONDS
from router.metrics.requests import RequestMetrics

_LOAD_GAUGES = (
    ("queue_depth", "Requests that wait for pages or for a batch slot.", "waiting"),
    ("queued_prompt_tokens", "Prompt tokens that workers have yet to compute.", "queued_prompt_tokens"),
    ("running_requests", "Requests that hold pages.", "running"),
    ("generating_requests", "Requests past their prompt.", "generating"),
    ("kv_pages_held", "Pages that requests own.", "kv_pages_held"),
    ("kv_pages_reserved", "Held pages whose prompts are still with a prefill worker.", "kv_pages_reserved"),
    ("kv_pages_cached", "Pages that nobody owns, but whose KV is kept for reuse.", "kv_pages_cached"),
    ("open_transfers", "Chunks of KV in transfer buffers.", "open_transfers"),
)
_POOL_GAUGES = (
    ("pool_min", "The fewest workers that a pool may have.", "min_workers"),
    ("pool_max", "The most workers that a pool may have.", "max_workers"),
    ("pool_target", "The workers that a pool should have now.", "target_workers"),
    ("pool_demand", "A pool's demand, in workers.", "demand"),
    ("unplaced_workers", "Wanted workers that Ray has no room for.", "unplaced_workers"),
)


@dataclass(frozen=True, eq=False)
class Exposition(Collector):
    settings: Settings
    metrics: RequestMetrics  # Supplies only the names and labels; the values come from `totals`.
    totals: Mapping[str, float] | None  # None leaves the counters out.
    snapshot: Snapshot | None  # None while the control plane is away.
    routers: Sequence[RouterState]

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        up = self.snapshot is not None
        yield GaugeMetricFamily("baton_control_plane_up", "Whether the control plane answered.", up)
        if self.totals is not None:
            yield from self._request_counters(self.totals)
            yield from self._worker_counters(self.totals)
        if self.snapshot is not None:
            yield from self._pools(self.snapshot)
        yield from self._routers()
        yield from self._processes()

    def _request_counters(self, totals: Mapping[str, float]) -> Iterator[Metric]:
        for family in self.metrics.registry.collect():
            family.samples = [
                sample._replace(value=totals.get(series_key(sample.name, sample.labels), 0))
                for sample in family.samples
            ]
            yield family
        yield CounterMetricFamily(CPU_SECONDS, "CPU time of the routers.", totals.get(CPU_SECONDS, 0))

    def _worker_counters(self, totals: Mapping[str, float]) -> Iterator[Metric]:
        tiers = CounterMetricFamily(
            "baton_tier_loaded_tokens_total", "Tokens whose KV came from a cache tier.", labels=["tier"]
        )
        for counted in fields(Counters):
            name, meaning = f"baton_{counted.name}_total", counted.metadata["meaning"]
            by_role = {role: totals.get(series_key(name, {"role": role}), 0) for role in self.settings.pools}
            if counted.name == "kv_transfer_bytes":  # Only decode workers count it, so it has no role.
                yield CounterMetricFamily(name, meaning, sum(by_role.values()))
            elif counted.name.endswith("_loaded_tokens"):
                tiers.add_metric([counted.name.removesuffix("_loaded_tokens")], sum(by_role.values()))
            else:
                counter = CounterMetricFamily(name, meaning, labels=["role"])
                for role, total in by_role.items():
                    counter.add_metric([role], total)
                yield counter
        yield tiers
        decisions = CounterMetricFamily(
            SCALING_DECISIONS, "Times that a pool was told to grow or shrink.", labels=["role", "direction"]
        )
        for role, direction in itertools.product(self.settings.pools, ("up", "down")):
            key = series_key(SCALING_DECISIONS, {"role": role, "direction": direction})
            decisions.add_metric([role, direction], totals.get(key, 0))
        yield decisions
        yield CounterMetricFamily(
            ROLE_SWITCHES, "Times that a worker took the other role.", totals.get(ROLE_SWITCHES, 0)
        )

    def _pools(self, snapshot: Snapshot) -> Iterator[Metric]:
        members = snapshot.members
        for name, meaning, attribute in _LOAD_GAUGES:
            loads = ((m.role, getattr(snapshot.loads[m.id], attribute)) for m in members)
            yield self._by_role(name, meaning, loads)
        yield self._by_role(
            "kv_pages", "Pages in the pools.", ((m.role, m.profile.kv_pages_total) for m in members)
        )
        for name, meaning, attribute in _POOL_GAUGES:
            values = ((pool.role, getattr(pool, attribute)) for pool in snapshot.pools)
            yield self._by_role(name, meaning, values, self.settings.pools)
        workers = GaugeMetricFamily("baton_workers", "Workers.", labels=["role", "state"])
        counts = Counter((member.role, member.state) for member in members)
        for labels in itertools.product(self.settings.roles, ("starting", "ready", "draining")):
            workers.add_metric(labels, counts[labels])
        yield workers
        channels = GaugeMetricFamily("baton_kv_channels", "Open KV channels.", labels=["role", "transport"])
        counts = Counter(
            (m.role, each.transport) for m in members for each in snapshot.loads[m.id].kv_channels
        )
        for labels in itertools.product(self.settings.roles, ("nccl", "host")):
            channels.add_metric(labels, counts[labels])
        yield channels

    def _routers(self) -> Iterator[Metric]:
        routers = self.routers
        for name, meaning, value in (
            ("routers", "Routers that are reporting.", len(routers)),
            (
                "unstarted_requests",
                "Requests that count against the limit.",
                sum(r.unstarted for r in routers),
            ),
            ("max_queue", "The limit on unstarted requests.", self.settings.max_queue),
            ("waiting_for_worker", "Requests that no worker can take yet.", sum(r.pending for r in routers)),
        ):
            yield GaugeMetricFamily(f"baton_{name}", meaning, value)
        pending = ((role, p.requests) for router in routers for role, p in router.pending_by_role.items())
        pending = ((role, requests) for role, requests in pending if role != ANY_POOL)
        yield self._by_role("held_requests", "Requests that wait at a router for this pool.", pending)

    def _processes(self) -> Iterator[Metric]:
        loads = self.snapshot.loads if self.snapshot else {}
        for name, meaning in (
            ("resident_memory_bytes", "Resident memory."),
            ("open_files", "Open file descriptors."),
        ):
            gauge = GaugeMetricFamily(f"baton_process_{name}", meaning, labels=["process"])
            gauge.add_metric(["router"], sum(getattr(router, name) for router in self.routers))
            for member_id, load in loads.items():
                if load.open_files:
                    gauge.add_metric([member_id], getattr(load, name))
            yield gauge

    def _by_role(
        self, name: str, meaning: str, values: Iterable[tuple[str, float]], roles: Iterable[str] = ()
    ) -> Metric:
        """Returns a gauge of the sum of `values` for each role. A pool with no workers reads 0."""
        sums: dict[str, float] = dict.fromkeys(roles or self.settings.roles, 0)
        for role, value in values:
            sums[role] = sums.get(role, 0) + value
        gauge = GaugeMetricFamily(f"baton_{name}", meaning, labels=["role"])
        for role, total in sums.items():
            gauge.add_metric([role], total)
        return gauge
