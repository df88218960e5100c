"""Writing answers and errors in OpenAI's shapes."""

import time

import orjson

from cluster import errors
from router.api.openai_requests import Call
from router.api.proto_json import as_json
from router.service import Delta, Ending
from router.text.template import Chat

Json = dict[str, object]

DONE = b"data: [DONE]\n\n"

_STATUSES = {
    errors.InvalidRequest: 400,
    errors.Unauthenticated: 401,
    errors.NotFound: 404,
    errors.TooLarge: 413,
    errors.Overloaded: 429,
    errors.Unavailable: 503,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_CODES = {
    400: "invalid_request",
    401: "invalid_api_key",
    404: "model_not_found",
    413: "request_too_large",
    429: "queue_full",
    500: "internal_error",
    503: "unavailable",
}


def describe_error(error: Exception) -> tuple[int, Json]:
    """The status and body for a failure. A bug's own message is not for clients."""
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    message = str(error) if isinstance(error, errors.BatonError) else "internal error; see the server's log"
    field = error.field if isinstance(error, errors.InvalidRequest) else None
    return status, error_body(status, message, _CODES[status], field)


def error_body(status: int, message: str, code: str, field: str | None = None) -> Json:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def event(body: Json) -> bytes:
    """One server-sent event."""
    data = orjson.dumps(body)
    if not data.isascii():
        # JSON may hold these raw, but clients that use str.splitlines would cut the event there.
        data = data.replace(b"\xc2\x85", rb"\u0085")
        data = data.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
    return b"data: %b\n\n" % data


class Writer:
    """One answer, as a single body or as events."""

    def __init__(self, call: Call, request_id: str, model: str) -> None:
        self._call = call
        self._chat = isinstance(call.request.prompt, Chat)
        self._role_sent = False
        if self._chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if call.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self._head = {
            "id": f"{prefix}-{request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    def body(self, whole: Delta) -> Json:
        assert whole.ending is not None
        return {**self._head, "choices": [self._choice(whole)], **_totals(whole.ending)}

    def events(self, delta: Delta) -> bytes:
        """The chunk for a delta and, after the last, the events that end the stream."""
        chunk: Json = {**self._head, "choices": [self._choice(delta)]}
        if self._call.include_usage:
            chunk["usage"] = None
        if delta.ending is None:
            return event(chunk)
        if not self._call.include_usage:
            return event(chunk) + DONE
        return event(chunk) + event({**self._head, "choices": [], **_totals(delta.ending)}) + DONE

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": delta.ending and delta.ending.reason}
        if not self._chat:
            choice["text"] = delta.text
        elif self._role_sent:
            choice["delta"] = {"content": delta.text}
        else:
            choice["delta" if self._call.stream else "message"] = {"role": "assistant", "content": delta.text}
            self._role_sent = True
        if self._call.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice


def _totals(ending: Ending) -> Json:
    return {"usage": as_json(ending.usage), "timings": as_json(ending.timings)}
