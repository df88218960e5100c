"""The memory that a rank sets aside for KV transfer."""

import math

from cluster.config.settings import Role, Settings

MIN_NCCL_CHANNELS, MAX_NCCL_CHANNELS = 8, 32
CHANNEL_BYTES = 100 << 20  # an estimate of one NCCL communicator


def staging_budget(role: str, step_tokens: int) -> int:
    """In tokens. One chunk travels while the next is copied."""
    return 0 if role == "colocated" else 2 * step_tokens


def channel_budget(settings: Settings, role: str) -> int:
    """The most NCCL channels that a rank may have open.

    It covers the other pool at its upper bound. A small pool still gets the minimum, because `baton scale`
    can raise that bound after the KV pool has been sized.
    """
    if role == "colocated" or settings.kv_transfer == "host":
        return 0
    other: Role = "decode" if role == "prefill" else "prefill"
    own_tp, peer_tp = settings.tp_of(role), settings.tp_of(other)
    # A rank has a channel to each rank of a peer whose share of the heads overlaps its own.
    per_peer = max(
        math.ceil((rank + 1) * peer_tp / own_tp) - rank * peer_tp // own_tp for rank in range(own_tp)
    )
    return min(max(per_peer * settings.pools[other], MIN_NCCL_CHANNELS), MAX_NCCL_CHANNELS)
