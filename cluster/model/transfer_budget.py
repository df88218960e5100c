"""The memory that a rank sets aside for KV transfer, and for copies to and from the cache tiers."""

import math

from cluster.config.settings import FLEXIBLE, Role, Settings, roles_in

MIN_NCCL_CHANNELS, MAX_NCCL_CHANNELS = 8, 32
CHANNEL_BYTES = 100 << 20  # an estimate of one NCCL communicator


def staging_budget(settings: Settings, role: str, step_tokens: int) -> int:
    """In tokens, for one direction. One chunk travels while the next is copied."""
    return 2 * step_tokens if directions(settings, role) else 0


def directions(settings: Settings, pool: str) -> list[bool]:
    """For each staging buffer of the pool's workers, whether KV is sent from it rather than received."""
    return [role == "prefill" for role in roles_in(pool) if role != "colocated" and settings.generates]


def channel_budget(settings: Settings, role: str) -> int:
    """The most NCCL channels that a rank may have open.

    It covers the other pool at its upper bound. A small pool still gets the minimum, because `baton scale`
    can raise that bound after the KV pool has been sized.
    """
    if not directions(settings, role) or settings.kv_transfer == "host":
        return 0
    if role == FLEXIBLE:
        return min(max(settings.pools[FLEXIBLE] - 1, MIN_NCCL_CHANNELS), MAX_NCCL_CHANNELS)
    other: Role = "decode" if role == "prefill" else "prefill"
    own_tp, peer_tp = settings.tp_of(role), settings.tp_of(other)
    # A rank has a channel to each rank of a peer whose share of the heads overlaps its own.
    per_peer = max(
        math.ceil((rank + 1) * peer_tp / own_tp) - rank * peer_tp // own_tp for rank in range(own_tp)
    )
    return min(max(per_peer * settings.pools[other], MIN_NCCL_CHANNELS), MAX_NCCL_CHANNELS)


def tier_budget(settings: Settings, step_tokens: int) -> int:
    """In tokens. A step may evict a step's worth, write as much to disk, and load as much again."""
    return 3 * step_tokens if settings.has_tiers else 0
