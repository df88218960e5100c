"""Constants fitted to the timings that `baton bench engine` took on the user's machine."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.cache_spec import ITEM_BYTES
from cluster.model.json_files import read_json_object
from loadgen.simulation.cost.cards import CARDS, Card, card_named
from loadgen.simulation.cost.hardware import Constants, Hardware
from loadgen.simulation.cost.model import WorkerCost
from loadgen.simulation.cost.shape import ModelShape, shape_from_config
from loadgen.simulation.cost.solver import solve

FITTED = ("memory_share", "compute_share", "kv_share", "attention_share", "layer_s", "logit_s", "overlap")

# A CPU has no public figures, so its shares are of these nominal rates. Its link is gRPC on loopback.
CPU = Card("cpu", 0, 30, 0.2, 0.2, 0, 0, 0.4, 0.4)
CPU_CONSTANTS = Constants(link_share=1, all_reduce_s=300e-6, logit_s=1e-9, transfer_s=2e-3)
# CPU time beside the engines, measured with `baton serve` and `baton load` on one two-core AMD EPYC machine.
SERVING_STEP_S = 2.1e-3  # for gRPC, the router and the client to pass on one step's report
SERVING_TOKEN_S = 0.27e-3  # for each token in it
RAY_CORES = 0.19  # for Ray's own processes and the heartbeats

Values = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Timings:
    """The findings of `loadgen.bench.engine.calibration`, which timed one rank with no all-reduces."""

    device: str
    memory_gib: float
    cores: int
    tp: int
    shape: ModelShape
    steps: dict[int, np.ndarray]  # By thread count, rows of sequences, query, context and milliseconds.
    host: dict[int, np.ndarray]  # By thread count, rows of sequences and milliseconds.


def choose_hardware(
    gpu: str | None, calibrate: Path | None, gpus_per_node: int = 8, settings: Settings | None = None
) -> Hardware:
    """The hardware that `--gpu` and `--calibrate` describe. With neither, it is an H100.

    A CPU's speed depends on how many threads a rank has and on what shares the cores, which `settings` say.
    """
    if not calibrate:
        return Hardware.named(gpu or "h100", gpus_per_node)
    timings = read_timings(calibrate)
    if timings.device != "cpu":
        card = replace(_nearest_card(gpu, timings.device), memory_gib=timings.memory_gib)
        return _fitted(Hardware(card, gpus_per_node=gpus_per_node), timings, min(timings.steps))
    if gpu:
        raise SetupError(f"{calibrate} was timed on a CPU and says nothing about a GPU: drop it or --gpu")
    return _cpu_hardware(calibrate, timings, settings or Settings())


def read_timings(path: Path) -> Timings:
    report: Any = read_json_object(path)
    try:
        findings = [finding for part in report["parts"] for finding in part["findings"]]
        (about,), steps, host = (
            [finding["values"] for finding in findings if finding["name"] == name]
            for name in ("calibration", "step", "host")
        )
        timings = Timings(
            device=str(about["device"]),
            memory_gib=float(about["memory_gib"]),
            cores=int(about["cores"]),
            tp=int(about["tp"]),
            shape=shape_from_config(dict(json.loads(about["config"])), about["dtype"]),
            steps=_tables(steps, ("sequences", "query", "context", "ms")),
            host=_tables(host, ("sequences", "ms")),
        )
        complete = timings.steps and timings.steps.keys() == timings.host.keys()
        if report["format_version"] == 1 and complete and about["dtype"] in ITEM_BYTES:
            return timings
    except (KeyError, TypeError, ValueError):
        pass
    raise SetupError(f"{path} has no complete calibration; write one with `baton bench engine --model MODEL`")


def _tables(findings: Sequence[Values], columns: Sequence[str]) -> dict[int, np.ndarray]:
    tables = {
        threads: np.array(
            [[row[key] for key in columns] for row in findings if row["threads"] == threads], float
        )
        for threads in {row["threads"] for row in findings}
    }
    if not all(len(table) > 1 and np.isfinite(table).all() and table.min() > 0 for table in tables.values()):
        raise ValueError("too few timings, or one that is not a positive number")
    return tables


def _nearest_card(gpu: str | None, device: str) -> Card:
    """The timings replace the card's rates, but its links and its relative speed in FP8 remain."""
    if gpu:
        return card_named(gpu)
    if names := [name for name in CARDS if name in device.lower().replace(" ", "")]:
        return CARDS[max(names, key=len)]
    raise SetupError(f"the links of a {device} are not known: name the nearest card with --gpu")


def _cpu_hardware(path: Path, timings: Timings, settings: Settings) -> Hardware:
    ranks, cores, dtype = sum(settings.worker_tps), timings.cores, timings.shape.dtype
    threads = settings.threads or max(1, cores // ranks)
    if threads not in timings.steps or settings.dtype not in ("auto", dtype):
        raise SetupError(
            f"{path} has timings for {dtype} with {' or '.join(map(str, sorted(timings.steps)))} thread(s) "
            f"in a rank, so run `baton bench engine --threads {threads} --dtype {settings.dtype}`"
        )
    card = replace(CPU, memory_gib=timings.memory_gib)
    hardware = _fitted(Hardware(card, CPU_CONSTANTS, ranks, on_gpu=False, auto_dtype=dtype), timings, threads)
    if ranks * threads < cores:
        return hardware
    # No core is spare, so the router, the client and Ray take their time from the ranks. If the ranks have
    # more threads than there are cores, all of them are taken to be busy at once.
    constants = hardware.constants
    constants = replace(
        constants,
        host_step_s=constants.host_step_s + SERVING_STEP_S / cores,
        host_sequence_s=constants.host_sequence_s + SERVING_TOKEN_S / cores,
    )
    return replace(hardware, constants=constants, slowdown=ranks * threads / (cores - RAY_CORES))


def _fitted(hardware: Hardware, timings: Timings, threads: int) -> Hardware:
    rows = timings.steps[threads]
    steps = [(np.full(n, query), np.full(n, context), n) for n, query, context in rows[:, :3].astype(int)]
    no_links = replace(
        hardware, card=replace(hardware.card, link_gb_per_s=math.inf), gpus_per_node=timings.tp
    )

    def log_errors(constants: Constants) -> np.ndarray:
        lone_rank = replace(no_links, constants=replace(constants, all_reduce_s=0))
        cost = WorkerCost(timings.shape, lone_rank, timings.tp)
        return np.asarray(np.log([1e3 * cost.step_seconds(*step) for step in steps] / rows[:, 3]))

    sequences, host_ms = timings.host[threads].T
    sequence_s, step_s = np.polyfit(sequences, host_ms, 1).clip(0) / 1e3
    start = replace(hardware.constants, host_step_s=float(step_s), host_sequence_s=float(sequence_s))
    return replace(hardware, constants=solve(start, FITTED, log_errors))
