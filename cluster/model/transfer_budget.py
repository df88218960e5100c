"""The memory that a rank sets aside for KV transfer."""

from cluster.config.settings import Settings

MAX_NCCL_CHANNELS = 8
CHANNEL_BYTES = 100 << 20  # an estimate of one NCCL communicator


def staging_budget(role: str, step_tokens: int) -> int:
    """In tokens. One chunk travels while the next is copied."""
    return 0 if role == "colocated" else 2 * step_tokens


def channel_budget(settings: Settings, role: str) -> int:
    """The most NCCL channels that a rank may have open.

    The pools' sizes play no part, because `baton scale` can change them after the KV pool has been sized.
    """
    return 0 if role == "colocated" or settings.kv_transfer == "host" else MAX_NCCL_CHANNELS
