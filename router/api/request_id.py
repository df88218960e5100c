"""Reading a request's id and trace context from its HTTP headers, and echoing the id."""

from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router.inputs.caller import begin_call

REQUEST_ID_HEADER = b"x-request-id"
_READ = (REQUEST_ID_HEADER, b"traceparent", b"tracestate")


class IdentifyRequest:
    """ASGI middleware that sets the caller, and puts the request's id on whatever response follows."""

    def __init__(self, app: ASGIApp, *, echo: bool) -> None:
        self._app = app
        self._echo = echo

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        sent = {name: value.decode("latin-1") for name, value in scope["headers"] if name in _READ}
        echo = (REQUEST_ID_HEADER, begin_call(*map(sent.get, _READ)).request_id.encode())

        def send_with_id(message: Message) -> Awaitable[None]:
            # This returns `send`'s own coroutine, because it runs for every token.
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), echo]
            return send(message)

        await self._app(scope, receive, send_with_id if self._echo else send)
