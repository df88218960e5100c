"""Failures in OpenAI's shape."""

from starlette.responses import Response

from cluster import errors
from router.api.asgi import Json, json_response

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
ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    500: {"Connection": "close"},  # uvicorn closes the connection after a bug, so clients must not reuse it.
}


def error_response(error: Exception) -> Response:
    status, body = describe_error(error)
    return json_response(body, status, ERROR_HEADERS.get(status))


def describe_error(error: Exception) -> tuple[int, Json]:
    """Returns the status and body for a failure."""
    status, message = status_and_message(error)
    field = error.field if isinstance(error, errors.InvalidRequest) else None
    code = "context_length_exceeded" if isinstance(error, errors.ContextExceeded) else _CODES[status]
    return status, error_body(status, message, code, field)


def status_and_message(error: Exception) -> tuple[int, str]:
    """The message of an unexpected exception is withheld."""
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    message = str(error) if isinstance(error, errors.BatonError) else "internal error; see the server's log"
    return status, message


def error_body(status: int, message: str, code: str, field: str | None = None) -> Json:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}
