"""How the attention kernels divide their work, from what the host knows without asking the device."""

from dataclasses import dataclass
from functools import cache

import torch

MAX_SPLITS = 64
LONG_SPLITS = 4  # what a long context may take even in a batch that fills the card
SMALLEST_DOT = 16  # tl.dot takes no shorter side


@dataclass(frozen=True, slots=True)
class Card:
    processors: int
    shared_bytes: int  # the most that one program may use
    capability: int  # such as 90 for sm_90

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int  # (token, head) pairs
    keys: int
    warps: int
    stages: int


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # The interpreter runs one program at a time, so it gets few of them.
        return Card(processors=8, shared_bytes=227 * 1024, capability=80)
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]  # missing from the stubs
    return Card(properties.multi_processor_count, shared_bytes, 10 * properties.major + properties.minor)


def power_of_two(size: int) -> int:
    """The least one that holds `size`. Triton's own helper costs microseconds a call."""
    return 1 << (size - 1).bit_length()


def dot_side(size: int) -> int:
    return max(power_of_two(size), SMALLEST_DOT)


def decode_tile(group: int, head_dim: int, itemsize: int) -> Tile:
    # Looking up the pages takes half of the stages, so five keep two tiles of KV on their way.
    if itemsize == 4 or head_dim > 128:
        return Tile(dot_side(group), keys=32, warps=4, stages=3)
    return Tile(dot_side(group), keys=64, warps=4, stages=5)


def prefill_tile(head_dim: int, itemsize: int, card: Card) -> Tile:
    if itemsize == 4:  # Exact float32 products do without the matrix units and their registers.
        return Tile(rows=32, keys=32, warps=8, stages=2)
    if head_dim > 128 or card.shared_bytes < 160 * 1024:
        return Tile(rows=64, keys=32, warps=4, stages=3)
    return Tile(rows=128, keys=64, warps=8, stages=5)


def decode_parts(sequences: int, kv_heads: int, card: Card, *, exact: bool) -> tuple[int, int]:
    """How many splits of contexts fill the card, and how many to launch for each KV head.

    Unless `exact`, `sequences` is only a bound and many programs find no work, so fewer are kept spare.
    """
    filling = 2 * card.processors // kv_heads
    spare = LONG_SPLITS if exact else LONG_SPLITS // 2
    return filling, max(min(filling, MAX_SPLITS * sequences), spare * sequences)
