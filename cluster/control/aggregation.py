"""Counter aggregation: sums the cluster's counters so that no restart doubles them or sets them back.

Each process counts for itself, from zero, under an id that it never shares. A total is the sum, over those
sources, of the highest value seen from each. Copies can therefore be merged in any order and any number of
times, and whichever copy survives restores the others.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from protos.routers_pb2 import AggregatedCounters


def series_key(name: str, labels: Mapping[str, str]) -> str:
    return " ".join([name, *(f"{label}={value}" for label, value in sorted(labels.items()))])


class CounterAggregator:
    def __init__(self) -> None:
        self.counters = AggregatedCounters()

    def record(self, source: str, totals: Mapping[str, float]) -> None:
        known = self.counters.sources[source].series
        for key, value in totals.items():
            if value > known.get(key, 0):
                known[key] = value

    def record_worker(self, worker_id: str, role: str, counters: Mapping[str, float]) -> None:
        self.record(
            worker_id, {series_key(f"baton_{name}_total", {"role": role}): n for name, n in counters.items()}
        )

    def merge(self, other: AggregatedCounters) -> None:
        """Merges another copy into this one.

        If one copy has seen more retirements, a source that only the other has may already be in `retired`.
        It is left out, so that it is not counted twice. If it is still alive, it will be recorded again.
        """
        counters = self.counters
        if other.retirements > counters.retirements:
            counters.retirements = other.retirements
            counters.retired.CopyFrom(other.retired)
            for source in set(counters.sources) - set(other.sources):
                del counters.sources[source]
        for source, totals in other.sources.items():
            if other.retirements == counters.retirements or source in counters.sources:
                self.record(source, totals.series)

    def retire(self, sources: Iterable[str]) -> None:
        """Folds sources that have ended into one sum, to bound memory. Only the control plane does this."""
        for source in sources:
            for key, value in self.counters.sources[source].series.items():
                self.counters.retired.series[key] += value
            del self.counters.sources[source]
        self.counters.retirements += 1

    def totals(self) -> dict[str, float]:
        """Sources are added in a fixed order, so that rounding cannot make a sum fall."""
        sums = defaultdict(float, self.counters.retired.series)
        for source in sorted(self.counters.sources):
            for key, value in self.counters.sources[source].series.items():
                sums[key] += value
        return dict(sums)
