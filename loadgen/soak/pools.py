"""Telling a KV pool that is being touched for the first time from a leak.

A CPU worker's pool becomes resident page by page, and an untouched page is used only when no other is free.
So its memory rises exactly when it holds and caches more pages than it ever has, at any point of a soak.
"""

from collections import Counter

from loadgen.load.watch import Sample
from protos.admin_pb2 import ClusterStatus


class HostPools:
    """Attributes a worker's growth to its KV pool in the rounds in which its pages in use set a record.

    Records become rare once the prefix cache is full, so a leak shows in all the other rounds.
    """

    def __init__(self) -> None:
        self._most_pages = Counter[str]()
        self._set_record: set[str] = set()  # in this round
        self._resident: dict[str, float] = {}  # after the round before
        self._pool_growth: dict[str, float] = {}

    def observe(self, status: ClusterStatus) -> None:
        for worker in status.workers:
            in_use = worker.kv_pages_held + worker.kv_pages_cached
            if worker.device == "cpu" and in_use > self._most_pages[worker.id]:
                self._most_pages[worker.id] = in_use
                self._set_record.add(worker.id)

    def end_round(self, gauges: Sample) -> Sample:
        """For each "memory/process", returns an "unexplained/process" without its pool's growth."""
        unexplained = {}
        for name, resident in gauges.items():
            kind, _, process = name.partition("/")
            if kind != "memory":
                continue
            if process in self._set_record:
                growth = max(0, resident - self._resident.get(process, resident))
                self._pool_growth[process] = self._pool_growth.get(process, 0) + growth
                self._set_record.remove(process)
            self._resident[process] = resident
            unexplained[f"unexplained/{process}"] = resident - self._pool_growth.get(process, 0)
        return unexplained
