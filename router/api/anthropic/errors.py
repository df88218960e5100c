"""Failures in Anthropic's shape. Their statuses are those of the other routes."""

from starlette.responses import Response

from cluster.errors import ContextExceeded
from router.api.asgi import Json, json_response
from router.api.openai.errors import ERROR_HEADERS, status_and_message

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_response(error: Exception) -> Response:
    status, message = _describe(error)
    return json_response(error_body(status, message), status, ERROR_HEADERS.get(status))


def error_body(status: int, message: str) -> Json:
    return {"type": "error", "error": _error_object(status, message)}


def error_object(error: Exception) -> Json:
    return _error_object(*_describe(error))


def _error_object(status: int, message: str) -> Json:
    return {"type": _TYPES.get(status, "invalid_request_error"), "message": message}


def _describe(error: Exception) -> tuple[int, str]:
    status, message = status_and_message(error)
    if isinstance(error, ContextExceeded):  # Agents compact their history when they read these words.
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. {message}"
    return status, message
