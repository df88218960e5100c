"""The ways to divide a budget of GPUs into workers, and the limits that the planner may set on them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from cluster.config.declaration import MAX_POOL_SIZE
from cluster.config.settings import FLEXIBLE, PoolName

# A colocated worker's step size sets both its TPOT and its throughput, so it is searched more finely.
COLOCATED_STEP_TOKENS = (
    *range(64, 256, 32),
    *range(256, 1024, 64),
    *range(1024, 2048, 256),
    2048,
    4096,
    8192,
)
DISAGGREGATED_STEP_TOKENS = (256, 512, 1024, 2048, 4096, 8192)
BATCH_SIZES = (16, 32, 64, 128, 256, 512, 1024)
LOCAL_PREFILL_TOKENS = (0, 256, 512, 1024)  # 0 turns local prefill off.


class Pool(NamedTuple):
    role: PoolName
    workers: int
    tp: int


@dataclass(frozen=True)
class Layout:
    pools: tuple[Pool, ...]  # one colocated or flexible pool, or the prefill pool and then the decode pool
    max_step_tokens: int = 2048
    max_batch_size: int = 256
    local_prefill_tokens: int = 256  # Colocated workers ignore it.

    @property
    def colocated(self) -> bool:
        return self.pools[0].role == "colocated"

    @property
    def flexible(self) -> bool:
        return self.pools[0].role == FLEXIBLE

    def fixed_splits(self) -> list["Layout"]:
        """The layouts that a flexible pool's roles may amount to."""
        _, workers, tp = self.pools[0]
        splits = ((Pool("prefill", n, tp), Pool("decode", workers - n, tp)) for n in range(1, workers))
        return [replace(self, pools=pools) for pools in splits]

    @property
    def kind(self) -> str:
        return "colocated" if self.colocated else "flexible" if self.flexible else "disaggregated"

    @property
    def gpus(self) -> int:
        return sum(pool.workers * pool.tp for pool in self.pools)

    @property
    def name(self) -> str:
        return " + ".join(f"{pool.workers} {pool.role} TP{pool.tp}" for pool in self.pools)

    @property
    def step_choices(self) -> tuple[int, ...]:
        return COLOCATED_STEP_TOKENS if self.colocated else DISAGGREGATED_STEP_TOKENS

    def with_step(self, tokens: int) -> "Layout":
        """The other two limits may not exceed the step's."""
        return Layout(
            self.pools, tokens, min(self.max_batch_size, tokens), min(self.local_prefill_tokens, tokens)
        )

    def settings(self) -> dict[str, int | str]:
        """The layout as keys of a serve config."""
        settings: dict[str, int | str] = {pool.role: pool.workers for pool in self.pools}
        if len({pool.tp for pool in self.pools}) == 1:
            settings["tp"] = self.pools[0].tp
        else:
            settings |= {f"{pool.role}_tp": pool.tp for pool in self.pools}
        settings |= {"max_step_tokens": self.max_step_tokens, "max_batch_size": self.max_batch_size}
        if self.colocated:
            return settings
        if self.local_prefill_tokens:
            return settings | {"local_prefill_tokens": self.local_prefill_tokens}
        return settings | {"disaggregate": "always"}


def tp_choices(gpus: int, gpus_per_node: int, heads: int) -> list[int]:
    """Powers of two, and a whole node. A worker never spans nodes."""
    node = min(gpus, gpus_per_node)
    return sorted(tp for tp in {node, *(1 << power for power in range(node.bit_length()))} if tp <= heads)


def divisions(gpus: int, gpus_per_node: int, tps: list[int]) -> Iterator[tuple[Pool, ...]]:
    """Every set of pools that packs into the nodes, and leaves no room for one more of its workers."""

    def packs(*pools: Pool) -> bool:
        return _packs(pools, gpus, gpus_per_node)

    def most(role: PoolName, tp: int, *others: Pool) -> Pool:
        left = gpus - sum(pool.workers * pool.tp for pool in others)
        sizes = range(min(left // tp, MAX_POOL_SIZE), 0, -1)
        return Pool(role, next((size for size in sizes if packs(Pool(role, size, tp), *others)), 0), tp)

    for tp in tps:
        yield (most("colocated", tp),)
        if (flexible := most(FLEXIBLE, tp)).workers > 2:  # With two, each role always has one.
            yield (flexible,)
    for prefill_tp, decode_tp in product(tps, tps):
        for workers in range(1, most("prefill", prefill_tp).workers + 1):
            prefill = Pool("prefill", workers, prefill_tp)
            decode = most("decode", decode_tp, prefill)
            if decode.workers and not packs(prefill._replace(workers=workers + 1), decode):
                yield prefill, decode


def _packs(pools: tuple[Pool, ...], gpus: int, gpus_per_node: int) -> bool:
    """Places the widest workers first. The last node may have fewer GPUs than the others."""
    free = [min(gpus_per_node, gpus - first) for first in range(0, gpus, gpus_per_node)]
    for _, workers, tp in sorted(pools, key=lambda pool: -pool.tp):
        for node, room in enumerate(free):
            placed = min(workers, room // tp)
            free[node], workers = room - placed * tp, workers - placed
        if workers:
            return False
    return True
