"""Accepting TCP connections in batches.

uvloop accepts one connection in each turn of its loop. A busy router's turn can take tens of milliseconds, so
new connections would queue in the kernel for seconds, refusals and health checks among them.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable

log = logging.getLogger(__name__)

MAX_ACCEPTS_A_TURN = 256  # This bounds how long new connections can hold up running streams.
RETRY_S = 0.25
COMPLAIN_EVERY_S = 60


class Acceptor:
    """Owns a listening socket, and gives each of its connections to a new protocol."""

    def __init__(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        self._listener = listener
        self._protocol = protocol
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._connecting: set[asyncio.Task] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._complain_at = 0.0
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        """Stops listening, and drops the connections whose TLS handshake is unfinished. Idempotent."""
        if self._retry:
            self._retry.cancel()
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()
        for task in self._connecting if self._tls else ():
            task.cancel()

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(MAX_ACCEPTS_A_TURN):
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            except ConnectionAbortedError:
                continue
            except OSError as error:
                self._pause(error)
                return
            task = self._loop.create_task(self._connect(connection))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)

    def _pause(self, error: OSError) -> None:
        """The process is out of files or memory. The socket stays readable, so trying again would spin."""
        self._loop.remove_reader(self._listener.fileno())
        self._retry = self._loop.call_later(RETRY_S, self._listen)
        if (now := self._loop.time()) >= self._complain_at:
            self._complain_at = now + COMPLAIN_EVERY_S
            log.warning("new connections must wait: %s (see `ulimit -n`)", error.strerror)

    async def _connect(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol, connection, ssl=self._tls)
        except OSError:  # The client left, or its TLS handshake failed.
            connection.close()
