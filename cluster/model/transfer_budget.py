"""The memory that a rank sets aside for KV transfer."""

import math

from cluster.config.settings import Role, Settings

MAX_NCCL_CHANNELS = 8
CHANNEL_BYTES = 100 << 20  # an estimate of one NCCL communicator


def staging_budget(role: str, step_tokens: int) -> int:
    """In tokens. One chunk travels while the next is copied."""
    return 0 if role == "colocated" else 2 * step_tokens


def channel_budget(settings: Settings, role: str) -> int:
    """The most NCCL channels that a rank may have open."""
    if role == "colocated":
        return 0
    peer: Role = "decode" if role == "prefill" else "prefill"
    channels_per_peer = math.ceil(settings.tp_of(peer) / settings.tp_of(role))
    # Allow for one more peer, because a replacement may connect before the old channel is found dead.
    return min(MAX_NCCL_CHANNELS, channels_per_peer * (settings.pools[peer] + 1))
