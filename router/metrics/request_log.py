"""What is left of a request once it has ended: its share of the metrics, and one line in the log."""

import logging

from router.dispatch.request import Request
from router.metrics.requests import RequestMetrics

log = logging.getLogger("baton.requests")

STAGES = ("queue", "prefill", "transfer", "decode")


def account_for(request: Request, outcome: str, metrics: RequestMetrics) -> None:
    metrics.requests.labels(outcome).inc()
    metrics.prompt_tokens.inc(len(request.ask.prompt_ids))
    metrics.output_tokens.inc(len(request.tokens))
    timings = request.timings()
    seconds = [getattr(timings, f"{stage}_seconds") for stage in STAGES]
    if request.tokens:
        for stage, spent in zip(STAGES, seconds, strict=True):
            metrics.stage_seconds.labels(stage).observe(spent)
    log.info(
        "request=%s outcome=%s prompt_tokens=%d cached_tokens=%d output_tokens=%d attempts=%d "
        "queue_s=%.3f prefill_s=%.3f transfer_s=%.3f decode_s=%.3f",
        request.id,
        outcome,
        len(request.ask.prompt_ids),
        request.cached_tokens,
        len(request.tokens),
        request.attempts,
        *seconds,
    )
