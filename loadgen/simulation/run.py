"""One simulated run of a workload: what `baton load` would have measured, and what each worker did."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cluster.autoscaling.autoscaler import describe
from cluster.config.settings import PAGE_SIZE, Settings
from cluster.control.counters import Counters
from loadgen.load.config import WorkloadConfig
from loadgen.load.driver import SAMPLE_INTERVAL_S, Run
from loadgen.load.experiment import Step, outline, workload_notes
from loadgen.load.summary import Targets, summarise
from loadgen.load.watch import cluster_gauges
from loadgen.records import Record
from loadgen.simulation.cluster import SimulatedCluster
from loadgen.simulation.config import SimulationConfig
from loadgen.simulation.cost.model import CostModel
from loadgen.simulation.traffic import Traffic
from loadgen.simulation.worker import SimulatedWorker
from loadgen.workload.plan import Workload
from protos.admin_pb2 import ClusterStatus, WorkerStatus
from protos.worker_pb2 import Load

# A stream that stands still for this long gets a note.
STALL_S = 5.0


@dataclass(frozen=True)
class WorkerUsage:
    """Shares and means are over the time for which the worker was there."""

    id: str
    role: str
    tp: int
    node: str
    seconds: float
    busy_share: float  # of the time, in which the device ran a step
    kv_tokens: int
    mean_kv_share: float  # of the pages, held by requests
    peak_kv_share: float
    mean_waiting: float  # requests that waited for pages or a batch slot
    counters: Counters  # Among them are steps, step_sequences, prefill_tokens and preemptions.


@dataclass(frozen=True)
class SimulatedStep(Step):
    """`run.records` has the time of every token."""

    workers: list[WorkerUsage]
    scaling: list[tuple[float, str]]  # the autoscaler's decisions, and their times


def simulate(
    settings: Settings,
    cost: CostModel,
    config: WorkloadConfig,
    workload: Workload,
    *,
    context: int | None = None,
    startup_s: float = SimulationConfig.worker_startup,
    timeout_s: float = SimulationConfig.timeout,
    acceptance: float = SimulationConfig.acceptance,
    stop: Callable[[Run], object] = lambda _: False,
) -> SimulatedStep:
    """Runs a workload that `experiment.plan` made from `config`. Its seed is the only source of chance.

    `context` is the limit that it was planned for, if not the cluster's. Only the notes and outline use it.
    `stop` sees the run twice a simulated second, and can end it early, which leaves the step incomplete.
    Raises `SetupError` if a worker does not fit.
    """
    cluster = SimulatedCluster(
        settings, cost, startup_s=startup_s, timeout_s=timeout_s, acceptance=acceptance
    )
    context = context or cluster.length_limit.tokens
    clock, run = cluster.clock, Traffic(cluster, config, workload).run
    loads: dict[str, list[Load]] = defaultdict(list)
    scaling: list[tuple[float, str]] = []
    cluster.pools.autoscaler.on_decision = lambda made: scaling.append((clock.now, describe(made)))
    stopped = False

    def sample() -> None:
        nonlocal stopped
        status = ClusterStatus(
            pools=cluster.pools.autoscaler.pools(),
            waiting_for_worker=sum(len(dispatcher.pending) for dispatcher in cluster.dispatchers),
        )
        for worker in cluster.workers:
            member, load = worker.member, worker.engine.load()
            loads[member.id].append(load)
            status.workers.append(
                WorkerStatus(
                    role=member.role,
                    state=member.state,
                    waiting=load.waiting,
                    kv_pages_held=load.kv_pages_held,
                )
            )
        run.duration_s, run.in_flight = clock.now, len(cluster.in_flight)
        run.samples.add({"t": clock.now, **cluster_gauges(status)})
        stopped = bool(stop(run))

    clock.every(SAMPLE_INTERVAL_S, sample)
    clock.run(lambda: stopped or len(run.records) == run.planned)
    run.duration_s = clock.now or SAMPLE_INTERVAL_S  # No time passes if every request is refused.

    targets = Targets(config.slo_ttft_ms or None, config.slo_tpot_ms or None, config.slo_e2e_ms or None)
    summary = summarise(run, targets)
    summary["notes"] += workload_notes(config, workload, context) + _stall_notes(run.records)
    workers = [
        _usage(worker, settings, loads[name], run.duration_s)
        for name, worker in cluster.pools.workers.items()
    ]
    return SimulatedStep(outline(config, workload, context), run, summary, workers, scaling)


def _usage(worker: SimulatedWorker, settings: Settings, loads: list[Load], ended_at: float) -> WorkerUsage:
    member, pages = worker.member, worker.scheduler.limits.page_count
    seconds = (worker.left_at or ended_at) - worker.started_at
    held = [load.kv_pages_held / pages for load in loads] or [0.0]
    return WorkerUsage(
        id=member.id,
        role=member.role,
        tp=settings.tp_of(member.role),
        node=member.node,
        seconds=seconds,
        busy_share=min(1.0, worker.device_seconds / seconds) if seconds else 0.0,
        kv_tokens=pages * PAGE_SIZE,
        mean_kv_share=sum(held) / len(held),
        peak_kv_share=max(held),
        mean_waiting=sum(load.waiting for load in loads) / len(held),
        counters=worker.scheduler.counters,
    )


def _stall_notes(records: list[Record]) -> list[str]:
    """Counts the wait that ended in a timeout too, because the latencies leave out requests that failed."""
    pauses = [float(np.diff([*record.chunks, record.ended]).max()) for record in records if record.chunks]
    if not (stalls := [pause for pause in pauses if pause >= STALL_S]):
        return []
    return [
        f"{len(stalls):,} answers stalled for {STALL_S:g} s or more between two tokens, "
        f"the worst for {max(stalls):,.0f} s."
    ]
