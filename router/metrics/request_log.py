"""Records a request that has ended: in the metrics, and as one line in the log."""

import logging
from dataclasses import dataclass
from typing import Literal

from protos.inference_pb2 import StageTimings
from router.metrics.requests import STAGES, RequestMetrics

log = logging.getLogger("baton.requests")

Outcome = Literal["finished", "closed", "failed"]


@dataclass(frozen=True, slots=True)
class RequestSummary:
    id: str
    outcome: Outcome
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    attempts: int
    timings: StageTimings


def record_request(summary: RequestSummary, metrics: RequestMetrics) -> None:
    metrics.requests.labels(summary.outcome).inc()
    metrics.prompt_tokens.inc(summary.prompt_tokens)
    metrics.output_tokens.inc(summary.output_tokens)
    seconds = [getattr(summary.timings, f"{stage}_seconds") for stage in STAGES]
    if summary.output_tokens:
        for stage, spent in zip(STAGES, seconds, strict=True):
            metrics.stage_seconds.labels(stage).observe(spent)
    log.info(
        "request=%s outcome=%s prompt_tokens=%d cached_tokens=%d output_tokens=%d attempts=%d "
        "queue_s=%.3f prefill_s=%.3f transfer_s=%.3f decode_s=%.3f",
        summary.id,
        summary.outcome,
        summary.prompt_tokens,
        summary.cached_tokens,
        summary.output_tokens,
        summary.attempts,
        *seconds,
    )
