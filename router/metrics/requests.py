"""What a router measures of its own requests.

Every labelled series is created at the start, because a router shows a cluster total only for a series that
it has itself.
"""

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from cluster.control.aggregation import series_key

LATENCY_BUCKETS_S = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120)
STAGES = ("queue", "prefill", "transfer", "decode")


class RequestMetrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "baton_requests", "Requests, by how they ended.", ["outcome"], registry=registry
        )
        for outcome in ("finished", "closed", "refused", "failed"):
            self.requests.labels(outcome)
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

    def totals(self) -> dict[str, float]:
        return {
            series_key(sample.name, sample.labels): sample.value
            for family in self.registry.collect()
            for sample in family.samples
            if sample.value
        }
