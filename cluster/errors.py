"""Failures that a user should read. Anything else that is raised is a bug."""


class BatonError(Exception):
    """Its message names the cause and stands alone, with no traceback."""


class SetupError(BatonError):
    """The cluster cannot start as asked: a setting, the model or the machine is at fault."""


class InvalidRequest(BatonError):
    """The request is malformed. `field` names the part at fault, if one is."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextExceeded(InvalidRequest):
    """The prompt, or the prompt with `max_tokens`, does not fit. Agents compact their history on this error.

    `tokens` is what the request needs, or a lower bound if its text was too long to tokenise.
    """

    def __init__(self, message: str, field: str, tokens: int, limit: int) -> None:
        super().__init__(message, field)
        self.tokens = tokens
        self.limit = limit


class Unauthenticated(BatonError):
    """The API key is wrong or missing."""


class Forbidden(BatonError):
    """The API key is right, but does not allow this call."""


class NotFound(BatonError):
    """The request names a model or a worker that is not here."""


class TooLarge(BatonError):
    """The request's body is over the limit."""


class Overloaded(BatonError):
    """The queue is full; the same request may succeed later."""


class Unavailable(BatonError):
    """No worker could serve the request."""
