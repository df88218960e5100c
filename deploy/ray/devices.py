"""Decides which devices the workers run on, and what each worker reserves from Ray."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cluster.config.settings import DECLARATIONS, Settings
from cluster.errors import SetupError
from workers.process.driver import Gpus, find_gpus

# Reserving this tiny amount keeps a worker off a node that was started with no CPUs, as a head often is.
NOMINAL_CPUS = 0.001
POOL_SETTINGS = (
    *("prefill", "decode", "colocated", "workers", "tp", "prefill_tp", "decode_tp"),
    *("disaggregate", "local_prefill_tokens", "kv_transfer"),
)


@dataclass(frozen=True)
class Devices:
    cuda: bool
    sharers: int  # how many ranks share one GPU or, on CPUs, the cores and memory of all the nodes
    spread: bool = False  # whether these are CPU workers on a cluster that may have several nodes

    def gpus_for(self, tp: int) -> float:
        """The GPUs that a worker reserves, rounded down because Ray counts in ten-thousandths of a GPU."""
        return (tp * 10_000 // self.sharers) / 10_000 if self.cuda else 0

    def cpus_for(self, tp: int, threads: int | None) -> float:
        if not self.spread:
            return 0
        return tp * threads if threads else NOMINAL_CPUS

    def sharers_on_node(self, settings: Settings, node_cpus: int, nodes: int) -> int:
        """How many ranks may share a node that has `node_cpus`. `nodes` counts the nodes that have CPUs."""
        if not self.spread:
            return self.sharers
        if settings.threads:  # Workers reserve these CPUs, so Ray places no more ranks than fit.
            return min(self.sharers, max(1, node_cpus // settings.threads))
        # Serve spreads each pool over the nodes.
        return sum(math.ceil(size / nodes) * settings.tp_of(role) for role, size in settings.pools.items())

    def assigned(self, gpu_ids: Sequence[int | str], tp: int) -> list[str]:
        """Each rank's device, from the GPUs that Ray gave its replica. Ray names them as
        CUDA_VISIBLE_DEVICES does, while CUDA numbers them by their place in that list."""
        if not self.cuda:
            return ["cpu"] * tp
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return [f"cuda:{visible.split(',').index(str(gpu)) if visible else gpu}" for gpu in sorted(gpu_ids)]


def local_gpus(settings: Settings) -> Gpus:
    return Gpus() if settings.device == "cpu" else find_gpus()


def with_default_pools(settings: Settings, gpus: int) -> Settings:
    """A single GPU gets one colocated worker, unless a setting concerns the two pools.

    Two workers on one GPU would each hold the weights, take turns on it, and pass KV through host memory.
    """
    chosen = any(getattr(settings, name) != DECLARATIONS[name].default for name in POOL_SETTINGS)
    if gpus != 1 or settings.device == "cpu" or chosen or not settings.generates:
        return settings
    return replace(settings, colocated=1)


def choose_devices(settings: Settings, gpus: int, *, may_grow: bool = False) -> Devices:
    """Too few GPUs is an error, unless the cluster `may_grow`: then workers wait for more nodes."""
    ranks = sum(settings.worker_tps)
    if settings.device == "cpu" or (settings.device == "auto" and not gpus):
        return Devices(cuda=False, sharers=ranks, spread=may_grow)
    if gpus == 1 and max(settings.worker_tps) == 1:
        return Devices(cuda=True, sharers=ranks)
    if not may_grow and (shortage := gpu_shortage(settings, gpus)):
        raise SetupError(
            f"{shortage}: ask for fewer workers or ranks (--colocated 1 needs the fewest), "
            "or use --device cpu"
        )
    return Devices(cuda=True, sharers=1)


def gpu_shortage(settings: Settings, gpus: int) -> str | None:
    """Says why `gpus` cannot hold the pools at their smallest working size, or returns None if they can."""
    sizes = {role: max(1, bounds.least) for role, bounds in settings.bounds.items()}
    ranks = sum(size * settings.tp_of(role) for role, size in sizes.items())
    if ranks <= gpus:
        return None
    needs = " and ".join(f"{size} {role} at TP {settings.tp_of(role)}" for role, size in sizes.items())
    return f"{needs} need {ranks} GPU{'s' * (ranks > 1)}, and {gpus} can be used here"
