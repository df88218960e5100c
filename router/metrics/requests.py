"""What a router measures of its own requests. Every label's values are made at once, because a router shows
the cluster's totals under the series that it has itself."""

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from cluster.control.aggregation import series_key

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
