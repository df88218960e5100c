"""What the two APIs need from the cluster behind them."""

from collections.abc import AsyncIterator
from typing import Protocol

from cluster.requests import TokenRequest
from protos.admin_pb2 import ClusterStatus
from protos.inference_pb2 import StageTimings


class TokenStream(Protocol):
    """One request's tokens. Whoever opens it must close it."""

    id: str

    def __aiter__(self) -> AsyncIterator[list[int]]:
        """Yields what has arrived since the last read, up to a stop id (included) or `max_tokens`.

        Raises `Unavailable` if the cluster gives the request up.
        """

    def timings(self) -> StageTimings: ...

    def close(self) -> None:
        """Stops whatever work remains. Idempotent."""


class Backend(Protocol):
    def ready(self) -> bool:
        """Whether a request could be served now."""

    def kv_token_limit(self) -> int | None:
        """The most tokens, prompt and answer together, that every worker's pool holds. None until known."""

    def open(self, request: TokenRequest) -> TokenStream:
        """Starts a request. Raises `Overloaded` if the queue is full, and `Unavailable` during start-up."""

    async def status(self) -> ClusterStatus:
        """Raises `Unavailable` while the control plane is away."""

    async def drain(self, worker_id: str) -> None:
        """Raises `NotFound` or `Unavailable`."""

    async def metrics(self) -> bytes:
        """Prometheus text for the whole cluster."""
