"""How the kernels divide their work, from what the host knows without asking the device."""

from dataclasses import dataclass, replace
from functools import cache

import torch

MAX_SPLITS = 64
LONG_SPLITS = 4  # what a long context may take even in a batch that fills the card
PRODUCT_TOKENS = (1, 33, 129)  # a batch for each of the widening product's tiles
SMALLEST_DOT = 16  # tl.dot takes no shorter side
# A thread's most. Given no limit, ptxas sets its own, and may spill a few registers to fit another program.
ALL_REGISTERS = 255


@dataclass(frozen=True, slots=True)
class Card:
    processors: int
    shared_bytes: int  # the most that one program may use
    capability: int  # such as 90 for sm_90

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_block_fp8(self) -> bool:
        """cuBLAS has FP8 scales for blocks of 128 only on Hopper, and only from CUDA 12.9."""
        cuda = torch.version.cuda
        return self.capability == 90 and (cuda is None or tuple(map(int, cuda.split("."))) >= (12, 9))


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int  # (token, head) pairs
    keys: int
    warps: int
    stages: int
    registers: int | None = None


@dataclass(frozen=True, slots=True)
class ProductTile:
    tokens: int
    outputs: int
    inputs: int  # a multiple of 128 in 16 bits, which is the unit of torch's int4 layout
    warps: int
    stages: int
    registers: int | None = None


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
    """A group with more heads than a tile has rows takes several tiles, each of which reads all the keys."""
    if itemsize == 4:  # With more stages, widening FP8 KV to float32 would spill registers.
        return Tile(rows=16, keys=32 if head_dim <= 256 else 16, warps=8, stages=1, registers=ALL_REGISTERS)
    rows = min(dot_side(group), 32)
    if head_dim > 256:
        return Tile(rows, keys=32, warps=8, stages=3, registers=ALL_REGISTERS)
    if head_dim > 128:
        return Tile(rows, keys=32, warps=4, stages=3)
    # Looking up the pages takes half of the stages, so five keep two tiles of KV on their way.
    registers = ALL_REGISTERS if head_dim <= 64 else None
    return Tile(rows, keys=64, warps=4, stages=5, registers=registers)


def prefill_tile(head_dim: int, itemsize: int, card: Card) -> Tile:
    if itemsize == 4:  # Exact float32 products do without the matrix units and their registers.
        return Tile(rows=32 if head_dim <= 256 else 16, keys=16, warps=8, stages=1, registers=ALL_REGISTERS)
    if head_dim > 256:  # The sums of 64 rows would spill registers.
        return Tile(rows=32, keys=16, warps=8, stages=3, registers=ALL_REGISTERS)
    if head_dim > 128:  # On an A100, widening FP8 KV spills with three stages, but not with five.
        return Tile(rows=64, keys=16, warps=8, stages=3 if card.has_fp8 else 5)
    if card.shared_bytes < 160 * 1024:
        return Tile(rows=64, keys=32, warps=4, stages=3)
    # Before Hopper, operands pass through registers, and 64 keys of a large head would spill them.
    return Tile(rows=128, keys=64 if card.capability >= 90 or head_dim <= 64 else 32, warps=8, stages=5)


def decode_parts(sequences: int, head_tiles: int, card: Card, *, exact: bool) -> tuple[int, int]:
    """How many splits of contexts fill the card, and how many to launch for each tile of heads.

    Unless `exact`, `sequences` is only a bound and many programs find no work, so fewer are kept spare.
    """
    filling = 2 * card.processors // head_tiles
    spare = LONG_SPLITS if exact else LONG_SPLITS // 2
    return filling, max(min(filling, MAX_SPLITS * sequences), spare * sequences)


def product_tile(tokens: int, itemsize: int, card: Card, *, scale_last: bool) -> ProductTile:
    """A few tokens wait for the weights, so their tiles are narrow enough to give every processor one."""
    _, several, many = PRODUCT_TOKENS
    if itemsize == 4:
        return ProductTile(tokens=16, outputs=32, inputs=32, warps=4, stages=2)
    if tokens < several:
        return ProductTile(tokens=16, outputs=32, inputs=256, warps=4, stages=4)
    if tokens < many:
        return ProductTile(tokens=64, outputs=64, inputs=128, warps=4, stages=3)
    if scale_last or card.capability >= 90:
        return ProductTile(tokens=128, outputs=128, inputs=128, warps=8, stages=2)
    # Before Hopper, 128 outputs and the scales that each step applies would not all fit in registers.
    return ProductTile(tokens=128, outputs=64, inputs=128, warps=8, stages=2, registers=ALL_REGISTERS)


def expert_tile(tokens: int, itemsize: int, card: Card, *, plain: bool, scale_last: bool) -> ProductTile:
    """`tokens` are one expert's. `plain` weights are not quantised, and need no registers to be widened."""
    _, several, many = PRODUCT_TOKENS
    if itemsize == 4 or not plain:
        tile = product_tile(tokens, itemsize, card, scale_last=scale_last)
        # Left to itself, ptxas spills a few registers for 4-bit codes. This limit still fits three programs.
        return replace(tile, registers=168) if itemsize == 2 and tokens < several else tile
    if tokens < several:
        return ProductTile(tokens=16, outputs=64, inputs=128, warps=4, stages=4)
    if tokens < many:
        return ProductTile(tokens=64, outputs=128, inputs=64, warps=4, stages=4)
    return ProductTile(tokens=128, outputs=128, inputs=64, warps=8, stages=3)
