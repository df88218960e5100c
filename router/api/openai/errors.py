"""Failures in OpenAI's shape."""

from cluster import errors

Json = dict[str, object]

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
