"""The settings of one rank's runner."""

from dataclasses import dataclass
from pathlib import Path

import torch

from cluster.config.settings import Settings
from cluster.model.memory import MAX_GRAPH_TOKENS, Limits


@dataclass(frozen=True, slots=True, kw_only=True)
class RunnerOptions:
    folder: Path
    device: torch.device
    dtype: str
    page_size: int
    max_model_len: int
    max_batch_size: int
    max_step_tokens: int
    kv_tokens: int | None  # None takes what memory allows
    staging_tokens: int  # KV tokens that may sit in transfer buffers
    channel_count: int  # the most NCCL channels that may be open
    sharers: int  # rank processes, this one included, that start together on this device's memory
    staging_buffers: int = 1
    tier_tokens: int = 0
    host_tier_bytes: int = 0  # The worker takes these after a CPU's pool has been sized.
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    model_impl: str = "auto"
    task: str = "auto"
    whole_inputs: bool = False
    speculates: bool = False  # whether steps may have proposals, so that warm-up must cover them
    draft: Path | None = None  # the folder of a draft model or an EAGLE-3 head
    gpu_memory_utilization: float = Settings.gpu_memory_utilization
    graphs: bool | None = None  # run steps through static buffers; None does so where they can be captured
    graph_tokens: int = MAX_GRAPH_TOKENS  # the largest step with a prompt chunk that does so

    @property
    def limits(self) -> Limits:
        return Limits(
            max_model_len=self.max_model_len,
            max_batch_size=self.max_batch_size,
            max_step_tokens=self.max_step_tokens,
            staging_tokens=self.staging_tokens,
            channel_count=self.channel_count,
            staging_buffers=self.staging_buffers,
            tier_tokens=self.tier_tokens,
            graph_tokens=min(self.graph_tokens, self.max_step_tokens),
            whole_inputs=self.whole_inputs,
        )

    @property
    def sequence_tokens(self) -> int:
        """The most that a sequence takes pages for. A vector follows a full input, and counts as a token."""
        return self.max_model_len + (self.task in ("embed", "rerank"))

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
