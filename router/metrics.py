"""Prometheus metrics: what the router measures, and what the control plane knows of the workers."""

import itertools
from collections import Counter as Tally
from collections.abc import Iterator
from dataclasses import fields
from time import process_time

import psutil
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from cluster.control.ledger import series_key
from cluster.counters import Counters
from protos.control_pb2 import Snapshot

LATENCY_BUCKETS_S = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120)


class RequestMetrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "baton_requests", "Requests, by how they ended.", ["outcome"], registry=registry
        )
        for outcome in ("finished", "closed", "refused", "failed"):
            self.requests.labels(outcome)
        self.prompt_tokens = Counter("baton_prompt_tokens", "Of requests that have ended.", registry=registry)
        self.output_tokens = Counter("baton_output_tokens", "Of requests that have ended.", registry=registry)
        self.migrations = Counter(
            "baton_request_migrations",
            "Times that a request was started again on a worker.",
            registry=registry,
        )
        self.first_token = Histogram(
            "baton_time_to_first_token_seconds",
            "From acceptance until the first token reached the router.",
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.inter_token = Histogram(
            "baton_inter_token_seconds",
            "Between one request's tokens, as they reached the router.",
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.stage_seconds = Histogram(
            "baton_stage_seconds",
            "Time that a request spent in each stage.",
            ["stage"],
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        for stage in ("queue", "prefill", "transfer", "decode"):
            self.stage_seconds.labels(stage)
        self.placements = Counter(
            "baton_prompt_placements", "Prompts, by where they were computed.", ["role"], registry=registry
        )
        for role in ("prefill", "decode", "colocated"):
            self.placements.labels(role)

    def totals(self) -> dict[str, float]:
        return {
            series_key(sample.name, sample.labels): sample.value
            for family in self.registry.collect()
            for sample in family.samples
            if sample.value
        }

    def exposition(self, snapshot: Snapshot, waiting_for_worker: int) -> bytes:
        return generate_latest(self.registry) + generate_latest(_ClusterMetrics(snapshot, waiting_for_worker))


class _ClusterMetrics(Collector):
    def __init__(self, snapshot: Snapshot, waiting_for_worker: int) -> None:
        self._snapshot = snapshot
        self._roles = sorted({*snapshot.departed, *(member.role for member in snapshot.members)})
        self._waiting_for_worker = waiting_for_worker

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        loads = {
            role: [snapshot.loads[m.id] for m in snapshot.members if m.role == role] for role in self._roles
        }

        for name, meaning, attribute in (
            ("queue_depth", "Requests that wait for pages or for a place in the batch.", "waiting"),
            ("running_requests", "Requests that hold pages.", "running"),
            ("kv_pages_held", "Pages that requests own.", "kv_pages_held"),
            ("open_transfers", "Chunks of KV in transfer buffers.", "open_transfers"),
        ):
            gauge = GaugeMetricFamily(f"baton_{name}", meaning, labels=["role"])
            for role, role_loads in loads.items():
                gauge.add_metric([role], sum(getattr(load, attribute) for load in role_loads))
            yield gauge

        for counted in fields(Counters):
            totals = {
                role: sum(load.counters[counted.name] for load in [*role_loads, snapshot.departed[role]])
                for role, role_loads in loads.items()
            }
            name, meaning = f"baton_{counted.name}", counted.metadata["meaning"]
            if counted.name == "kv_transfer_bytes":  # Only receivers count, so a role would say nothing.
                yield CounterMetricFamily(name, meaning, sum(totals.values()))
                continue
            counter = CounterMetricFamily(name, meaning, labels=["role"])
            for role, total in totals.items():
                counter.add_metric([role], total)
            yield counter

        yield GaugeMetricFamily(
            "baton_waiting_for_worker", "Requests that no worker can take yet.", self._waiting_for_worker
        )
        yield from self._workers()
        yield from self._processes()

    def _workers(self) -> Iterator[Metric]:
        workers = GaugeMetricFamily("baton_workers", "Workers.", labels=["role", "state"])
        counts = Tally((member.role, member.state) for member in self._snapshot.members)
        for labels in itertools.product(self._roles, ("starting", "ready", "draining")):
            workers.add_metric(labels, counts[labels])
        yield workers
        pages: Tally[str] = Tally()
        for member in self._snapshot.members:
            pages[member.role] += member.profile.kv_pages_total
        capacity = GaugeMetricFamily("baton_kv_pages", "Pages in the pools.", labels=["role"])
        for role, count in pages.items():
            capacity.add_metric([role], count)
        yield capacity

    def _processes(self) -> Iterator[Metric]:
        memory = GaugeMetricFamily(
            "baton_process_resident_memory_bytes", "Resident memory.", labels=["process"]
        )
        files = GaugeMetricFamily("baton_process_open_files", "Open file descriptors.", labels=["process"])
        router = psutil.Process()
        memory.add_metric(["router"], router.memory_info().rss)
        files.add_metric(["router"], router.num_fds())
        for member_id, load in self._snapshot.loads.items():
            if load.open_files:
                memory.add_metric([member_id], load.resident_memory_bytes)
                files.add_metric([member_id], load.open_files)
        yield from (memory, files)
        yield CounterMetricFamily(
            "baton_router_cpu_seconds", "CPU time of this router's process.", process_time()
        )
