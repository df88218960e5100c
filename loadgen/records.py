"""A request to send, and the record of its answer."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

STAGES = ("queue", "prefill", "transfer", "decode")
POOLING_TASKS = ("embed", "rerank")
TASKS = ("generate", *POOLING_TASKS)


class Message(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Request:
    prompt: str | tuple[Message, ...]
    max_tokens: int
    ignore_eos: bool = True
    temperature: float = 0.0
    top_p: float | None = None
    seed: int | None = None
    cache_salt: str | None = None
    task: str = "generate"  # To rerank, the prompt is the one document.
    query: str = ""


@dataclass(slots=True)
class Record:
    """What happened to one request. Times are in seconds, and a `Run` counts them from its own start."""

    scheduled: float  # Every latency counts from this time, when the request should have been sent.
    sent: float = 0.0
    ended: float = 0.0
    chunks: "array[float]" = field(default_factory=lambda: array("d"))  # when each piece of text came
    prompt_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that the server says were cached
    output_tokens: int = 0
    max_tokens: int = 0
    counted_by_server: bool = False
    finish_reason: str | None = None
    stages: dict[str, float] | None = None  # seconds in each stage, as the server reports them
    error: str | None = None  # the kind: "timeout", "http_429", "grpc_unavailable", ...
    detail: str | None = None
    request_id: str | None = None  # sent as X-Request-Id, by which the server's log and traces know it

    def fail(self, kind: str, detail: object) -> None:
        self.error, self.detail = kind, " ".join(str(detail).split())[:300]

    @property
    def lag(self) -> float:
        return self.sent - self.scheduled

    @property
    def ttft(self) -> float:
        return (self.chunks[0] if self.chunks else self.ended) - self.scheduled

    @property
    def e2e(self) -> float:
        return self.ended - self.scheduled

    @property
    def tpot(self) -> float | None:
        """The mean time for each token after the first."""
        if self.output_tokens < 2 or not self.chunks:
            return None
        return (self.chunks[-1] - self.chunks[0]) / (self.output_tokens - 1)
