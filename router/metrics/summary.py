"""What is known of a request once it has ended. Times are on the dispatcher's clock."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from protos.inference_pb2 import StageTimings
from router.inputs.caller import Caller

Outcome = Literal["finished", "closed", "failed"]


@dataclass(slots=True)
class AttemptRecord:
    """Where one attempt ran, and when it reached each stage. A stage that it never reached has None."""

    began_at: float
    prompt_worker: str = ""  # the id of the worker that computed the prompt
    decode_worker: str = ""
    started_at: float | None = None
    first_token_at: float | None = None
    decoding_at: float | None = None
    cause: str = ""  # why the attempt was given up, if it was


@dataclass(frozen=True, slots=True)
class RequestSummary:
    id: str
    outcome: Outcome
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    attempts: int
    timings: StageTimings
    caller: Caller
    history: Sequence[AttemptRecord]  # Each attempt begins when the one before it ends.
    ended_at: float
    error: str
