"""Records a request that has ended: in the metrics, as one line in the log, and as a trace."""

import json
import logging
import re

from cluster.errors import BatonError
from router.inputs.caller import Caller
from router.metrics.invalid import field_label
from router.metrics.requests import STAGES, RequestMetrics
from router.metrics.summary import RequestSummary

log = logging.getLogger("baton.requests")

_PLAIN = re.compile(r"[\w.:/@+-]+", re.ASCII)


def record_request(summary: RequestSummary, metrics: RequestMetrics) -> None:
    metrics.count(summary.outcome, summary.caller.key)
    metrics.prompt_tokens.inc(summary.prompt_tokens)
    metrics.output_tokens.inc(summary.output_tokens)
    seconds = [getattr(summary.timings, f"{stage}_seconds") for stage in STAGES]
    if summary.output_tokens or summary.outcome == "finished":
        for stage, spent in zip(STAGES, seconds, strict=True):
            metrics.stage_seconds.labels(stage).observe(spent)
    if log.isEnabledFor(logging.INFO):
        log.info(
            "request=%s outcome=%s prompt_tokens=%d cached_tokens=%d output_tokens=%d attempts=%d "
            "queue_s=%.3f prefill_s=%.3f transfer_s=%.3f decode_s=%.3f prefill_worker=%s decode_worker=%s %s",
            summary.id,
            summary.outcome,
            summary.prompt_tokens,
            summary.cached_tokens,
            summary.output_tokens,
            summary.attempts,
            *seconds,
            ",".join(attempt.prompt_worker or "-" for attempt in summary.history),
            ",".join(attempt.decode_worker or "-" for attempt in summary.history),
            _caller_fields(summary.caller),
        )
    if metrics.tracer:
        metrics.tracer.record(summary)


def record_invalid(caller: Caller, error: BatonError, metrics: RequestMetrics) -> None:
    """The error's message is left out, because it may quote the request."""
    field = field_label(error)
    metrics.count("invalid", caller.key)
    metrics.invalid.labels(field).inc()
    log.info("outcome=invalid field=%s %s", field, _caller_fields(caller))
    if metrics.tracer:
        metrics.tracer.record_invalid(caller, field)


def _caller_fields(caller: Caller) -> str:
    """A client chooses the id, so it is quoted if it could pass for further fields."""
    request_id = caller.request_id or "-"
    shown = request_id if _PLAIN.fullmatch(request_id) else json.dumps(request_id)
    return f"key={caller.key or '-'} x_request_id={shown}"
