"""What the two APIs need from the cluster behind them."""

from collections.abc import AsyncIterator, Callable
from typing import Protocol

from cluster.errors import BatonError
from cluster.requests import TokenRequest
from protos.admin_pb2 import ClusterStatus, PoolStatus, RolloutRequest, RolloutStatus
from protos.inference_pb2 import StageTimings
from protos.worker_pb2 import Logprobs


class TokenStream(Protocol):
    """One request's tokens. Whoever opens it must close it."""

    id: str
    error: BatonError | None  # why it has failed, if it has
    # If logprobs were asked for, each token's entry is here before that token is read.
    logprobs: list[Logprobs]
    # If asked for, these start at the prompt's second token, and are complete before the first read.
    prompt_logprobs: list[Logprobs]
    # The prompt tokens that came from the prefix cache.
    cached_tokens: int
    # The whole answer of an embedding model or a reranker, as float32. Such a stream yields no token.
    vector: bytes

    def __aiter__(self) -> AsyncIterator[list[int]]:
        """Yields what has arrived since the last read, up to a stop id (included) or `max_tokens`.

        Raises `Unavailable` if the cluster gives the request up, and `InvalidRequest` if a worker refuses it.
        """

    def read_with(self, callback: Callable[[], None]) -> None:
        """In place of iterating: `callback` runs after each token, and once more when the request ends."""

    def timings(self) -> StageTimings: ...

    def close(self) -> None:
        """Stops whatever work remains. Idempotent."""


class Backend(Protocol):
    def ready(self) -> bool:
        """Whether a request could be served now."""

    def kv_token_limit(self) -> int | None:
        """The most tokens, prompt and answer together, that every worker's pool holds. None until known."""

    def check_room(self, background: bool) -> None:
        """Raises `Overloaded` if the queue has no room for the current caller in this priority class."""

    def count_invalid(self, error: BatonError) -> None:
        """Records that the current caller's request was refused for what it asked."""

    def open(self, request: TokenRequest, leader: TokenStream | None = None) -> TokenStream:
        """Starts a request. Raises `Overloaded` if the queue is full, and `Unavailable` during start-up.

        `leader` is an open stream with the same prompt. The new request waits to reuse its cached KV.
        """

    async def status(self) -> ClusterStatus:
        """Raises `Unavailable` while the control plane is away."""

    async def drain(self, worker_id: str) -> None:
        """Raises `NotFound` or `Unavailable`."""

    async def scale(self, role: str, size: str) -> PoolStatus:
        """Sets a pool's size or bounds. Raises `InvalidRequest` or `Unavailable`."""

    async def rollout(self, request: RolloutRequest) -> RolloutStatus:
        """Begins to move the cluster to other weights. Raises `InvalidRequest` or `Unavailable`."""

    async def metrics(self) -> bytes:
        """Prometheus text for the whole cluster."""
