"""OpenTelemetry spans for requests. This module is imported only if tracing is on.

A request's spans are all made when it ends, from times that the dispatcher keeps anyway, so a token costs
nothing more. The SDK's thread exports them, and drops them if the collector falls behind.
"""

import logging
import os
import time
from collections.abc import Callable
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from cluster.errors import SetupError
from router.inputs.caller import Caller
from router.metrics.summary import AttemptRecord, RequestSummary

ROOT_SPAN = "llm_request"  # vLLM's name
OTLP_HTTP_PORT = 4318
EXPORT_EVERY_MS = 1000
QUEUED_SPANS = 16384


class OtlpTracer:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "baton"}))
        # The provider is not the global one, which Ray may use.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(
            BatchSpanProcessor(_exporter(endpoint), QUEUED_SPANS, schedule_delay_millis=EXPORT_EVERY_MS)
        )
        self._tracer = self._provider.get_tracer("baton")
        self._propagator = TraceContextTextMapPropagator()
        # This logger would copy a client's malformed `tracestate` into the log, unquoted, for each request.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)

    def record(self, summary: RequestSummary) -> None:
        ns = _wall_clock(summary.ended_at)
        root = self._start_root(summary.caller, ns(summary.caller.arrived_at))
        if not root.is_recording():  # The caller or the sampler chose not to keep this trace.
            return
        root.set_attributes(
            {
                "gen_ai.response.id": summary.id,
                "gen_ai.usage.input_tokens": summary.prompt_tokens,
                "gen_ai.usage.output_tokens": summary.output_tokens,
                "baton.cached_tokens": summary.cached_tokens,
                "baton.outcome": summary.outcome,
                "baton.attempts": summary.attempts,
            }
        )
        if summary.outcome == "failed":
            root.set_status(StatusCode.ERROR, summary.error)
        history = summary.history
        ends = [*(attempt.began_at for attempt in history[1:]), summary.ended_at]
        self._record_stages(root, history[0], ends[0], ns)
        for number, (failed, attempt, end) in enumerate(zip(history, history[1:], ends[1:], strict=False), 2):
            retry = self._tracer.start_span(
                "retry", set_span_in_context(root), start_time=ns(attempt.began_at)
            )
            retry.set_attributes({"baton.attempt": number, "baton.retry.cause": failed.cause})
            retry.set_attributes(_workers(attempt))
            self._record_stages(retry, attempt, end, ns)
            retry.end(ns(end))
        root.end(ns(summary.ended_at))

    def record_invalid(self, caller: Caller, field: str) -> None:
        root = self._start_root(caller, _wall_clock(time.monotonic())(caller.arrived_at))
        root.set_attributes({"baton.outcome": "invalid", "baton.invalid_field": field})
        root.end()

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()

    def _start_root(self, caller: Caller, start_ns: int) -> Span:
        headers = {"traceparent": caller.traceparent, "tracestate": caller.tracestate}
        attributes = {"baton.request_id": caller.request_id}
        if caller.key:
            attributes["baton.key"] = caller.key
        parent = self._propagator.extract(headers, Context())
        return self._tracer.start_span(ROOT_SPAN, parent, SpanKind.SERVER, attributes, start_time=start_ns)

    def _record_stages(
        self, parent: Span, attempt: AttemptRecord, ended_at: float, ns: Callable[[float], int]
    ) -> None:
        """Each stage lasts until the next begins. The last has the error, if the attempt was given up."""
        sent_kv = attempt.decode_worker not in ("", attempt.prompt_worker)
        stages = [
            (name, at, worker)
            for name, at, worker in (
                ("queue", attempt.began_at, ""),
                ("prefill", attempt.started_at, attempt.prompt_worker),
                ("transfer", attempt.first_token_at if sent_kv else None, attempt.decode_worker),
                ("decode", attempt.decoding_at, attempt.decode_worker),
            )
            if at is not None
        ]
        context, ends = set_span_in_context(parent), [*(at for _, at, _ in stages[1:]), ended_at]
        for (name, at, worker), end in zip(stages, ends, strict=True):
            attributes = _workers(attempt) | ({"baton.worker": worker} if worker else {})
            span = self._tracer.start_span(name, context, attributes=attributes, start_time=ns(at))
            if attempt.cause and name == stages[-1][0]:
                span.set_status(StatusCode.ERROR, attempt.cause)
            span.end(ns(end))


def _workers(attempt: AttemptRecord) -> dict[str, str]:
    workers = {"baton.prefill_worker": attempt.prompt_worker, "baton.decode_worker": attempt.decode_worker}
    return {name: worker for name, worker in workers.items() if worker}


def _wall_clock(now: float) -> Callable[[float], int]:
    """Returns a function from times on the clock that reads `now` to nanoseconds since 1970."""
    now_ns = time.time_ns()
    return lambda at: now_ns - round((now - at) * 1e9)


def _exporter(endpoint: str) -> SpanExporter:
    """As in vLLM, the protocol is gRPC unless a variable says otherwise. An HTTP receiver's URL does too."""
    url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
    has_path = bool(url.path.strip("/"))
    looks_like_http = url.scheme.startswith("http") and (has_path or url.port == OTLP_HTTP_PORT)
    protocol = (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        or ("http/protobuf" if looks_like_http else "grpc")
    )
    secure = url.scheme in ("https", "grpcs")
    url = url._replace(scheme="https" if secure else "http")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        return GrpcExporter(url.geturl(), insecure=not secure)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter

        return HttpExporter((url if has_path else url._replace(path="/v1/traces")).geturl())
    raise SetupError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be grpc or http/protobuf, not {protocol!r}")
