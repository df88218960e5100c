"""The sizes that bound one worker's scheduler."""

from dataclasses import dataclass

from workers.kv_cache.sparse_pool import SparseLimits


@dataclass(frozen=True, slots=True)
class TransferGroup:
    """A group of the cache spec, as a hand-off sees it."""

    pool: int | None = None  # the number of its sparse pool, or None for the full pool
    staged_tokens: int = 1  # what one entry counts as in the staging buffer
    entry_bytes: int = 1  # summed over the worker's ranks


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
    whole_prompts: bool = False  # whether a prompt must be computed in one step
    sparse: tuple[SparseLimits, ...] = ()
    # Empty if the model keeps no KV. Its pages then cost nothing.
    groups: tuple[TransferGroup, ...] = (TransferGroup(),)
