"""Who sent the request that is being handled, and how they will look for it later.

Each API sets the caller once, in the task that handles the call. Admission, the request log and tracing read
it from there, so no protocol or route has to pass it along.
"""

import re
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

MAX_REQUEST_ID_CHARS = 200
MAX_TRACE_HEADER_CHARS = 512  # W3C asks that this much of a `tracestate` be passed on.
_USABLE_REQUEST_ID = re.compile(rf"[ -~]{{1,{MAX_REQUEST_ID_CHARS}}}")


@dataclass(slots=True)
class Caller:
    request_id: str = ""
    traceparent: str = ""  # as sent; only the tracer parses these two
    tracestate: str = ""
    key: str = ""  # the name of the caller's API key, never the key itself
    arrived_at: float = field(default_factory=time.monotonic)
    accepted: bool = False  # whether the cluster took the request, and so counts its outcome itself


NOBODY = Caller()
_caller: ContextVar[Caller] = ContextVar("caller")


def begin_call(request_id: str | None, traceparent: str | None, tracestate: str | None) -> Caller:
    """Makes up a request id if the caller sent none, or one that a header or a log line could not carry."""
    if not (request_id and _USABLE_REQUEST_ID.fullmatch(request_id)):
        request_id = secrets.token_hex(16)
    caller = Caller(request_id, _trace_header(traceparent), _trace_header(tracestate))
    _caller.set(caller)
    return caller


def current_caller() -> Caller:
    return _caller.get(None) or Caller()


def _trace_header(value: str | None) -> str:
    return value if value and len(value) <= MAX_TRACE_HEADER_CHARS else ""
