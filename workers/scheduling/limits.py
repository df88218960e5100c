"""The sizes that bound one worker's scheduler."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerLimits:
    page_count: int
    page_size: int
    max_model_len: int
    max_batch_size: int
    max_step_tokens: int
    staging_tokens: int  # at least max_step_tokens
    cache_pages: int = 0  # the most idle pages that the prefix cache keeps
    local_prefill_tokens: int = 0  # If set, it caps a step's prompt tokens while streams are running.
    assumed_answer_tokens: int = 256  # See `AnswerLengths`.
