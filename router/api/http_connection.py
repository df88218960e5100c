"""uvicorn's HTTP connection, with limits on the request head (the request line and headers).

uvicorn has no such limits, and it reads the head before the API key can be checked.
"""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024  # checked after each read, so a head that ends within one may be larger
HEAD_S = 75
MAX_PIPELINED = 64


class BoundedConnection(HttpToolsProtocol):
    _head_bytes = 0  # bytes since the last complete head or body chunk, so trailers count too
    _in_head = False
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_head()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._in_head:  # Most heads arrive in one read, and so need no timer.
            self._await_head()
        if len(self.pipeline) > MAX_PIPELINED:
            self.transport.abort()
        elif self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the request's headers are over the limit of {MAX_HEAD_BYTES} bytes")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True

    def on_headers_complete(self) -> None:
        self._end_head()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def _await_head(self) -> None:
        self._head_timer = self._head_timer or self.loop.call_later(HEAD_S, self.transport.abort)

    def _end_head(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_timer, self._head_bytes, self._in_head = None, 0, False
