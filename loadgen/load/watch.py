"""Sampling a server's state over time, in bounded memory."""

from collections import Counter
from typing import Generic, TypeVar

from protos.admin_pb2 import ClusterStatus

T = TypeVar("T")
Sample = dict[str, float]  # "t" in seconds, and gauges named "kind" or "kind/which"


class Thinned(Generic[T]):
    """Keeps an evenly spaced sample of the items added. Whenever it fills, it drops every other one."""

    def __init__(self, limit: int = 512) -> None:
        self.items: list[T] = []
        self._limit, self._stride, self._added = limit, 1, 0

    def add(self, item: T) -> None:
        if self._added % self._stride == 0:
            self.items.append(item)
            if len(self.items) > self._limit:
                self.items, self._stride = self.items[::2], self._stride * 2
        self._added += 1


def cluster_gauges(status: ClusterStatus | None) -> Sample:
    if status is None:
        return {}
    gauges = Counter({"waiting/router": status.waiting_for_worker})
    for pool in status.pools:  # An empty pool needs its gauges too.
        for role in ("prefill", "decode") if pool.role == "workers" else (pool.role,):
            gauges[f"waiting/{role}"] = gauges[f"workers/{role}"] = 0
    for worker in status.workers:
        gauges[f"waiting/{worker.role}"] += worker.waiting
        gauges[f"workers/{worker.role}"] += worker.state == "ready"
        gauges[f"pages/{worker.role}"] += worker.kv_pages_held
    return dict(gauges)
