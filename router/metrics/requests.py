"""What a router measures of its own requests.

Every labelled series is created at the start, because a router shows a cluster total only for a series that
it has itself.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from cluster.config.settings import Settings
from cluster.control.aggregation import series_key
from router.metrics.invalid import FIELD_LABELS

if TYPE_CHECKING:
    from router.metrics.tracing import OtlpTracer

LATENCY_BUCKETS_S = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120)
STAGES = ("queue", "prefill", "transfer", "decode")
OUTCOMES = ("finished", "closed", "refused", "failed", "invalid")


class RequestMetrics:
    def __init__(self, key_names: Sequence[str] = (), tracer: "OtlpTracer | None" = None) -> None:
        self.tracer = tracer
        disable_created_metrics()
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "baton_requests", "Requests, by how they ended.", ["outcome"], registry=registry
        )
        self._key_requests = Counter(
            "baton_key_requests", "Requests, by their API key's name.", ["key", "outcome"], registry=registry
        )
        for outcome in OUTCOMES:
            self.requests.labels(outcome)
            for name in key_names:
                self._key_requests.labels(name, outcome)
        self.invalid = Counter(
            "baton_invalid_requests", "Invalid requests, by the field at fault.", ["field"], registry=registry
        )
        for field in FIELD_LABELS:
            self.invalid.labels(field)
        self.prompt_tokens = Counter(
            "baton_prompt_tokens", "Prompt tokens of requests that have ended.", registry=registry
        )
        self.output_tokens = Counter(
            "baton_output_tokens", "Output tokens of requests that have ended.", registry=registry
        )
        self.migrations = Counter(
            "baton_request_migrations",
            "Times that a request was started again on a worker.",
            registry=registry,
        )
        self.ttft = Histogram(
            "baton_time_to_first_token_seconds",
            "TTFT: the time from acceptance until the first token reached the router.",
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.itl = Histogram(
            "baton_inter_token_seconds",
            "ITL: the time between one request's tokens, as they reached the router.",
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
        for stage in STAGES:
            self.stage_seconds.labels(stage)
        self.placements = Counter(
            "baton_prompt_placements", "Prompts, by where they were computed.", ["role"], registry=registry
        )
        for role in ("prefill", "decode", "colocated"):
            self.placements.labels(role)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        if not settings.otlp_traces_endpoint:
            return cls(settings.key_names)
        from router.metrics.tracing import OtlpTracer

        return cls(settings.key_names, OtlpTracer(settings.otlp_traces_endpoint))

    def count(self, outcome: str, key_name: str) -> None:
        self.requests.labels(outcome).inc()
        if key_name:
            self._key_requests.labels(key_name, outcome).inc()

    def totals(self) -> dict[str, float]:
        return {
            series_key(sample.name, sample.labels): sample.value
            for family in self.registry.collect()
            for sample in family.samples
            if sample.value
        }
