"""Runs the CUDA back end's Gated DeltaNet beside the reference's, which gets the same inputs in float32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from cluster.config.settings import PAGE_SIZE
from tests.gpu.kernel_errors import TOLERANCE, Case, make_metadata, row_error
from workers.kernels.cuda import CudaKernels
from workers.kernels.interface import DeltaRule
from workers.kernels.reference import ReferenceKernels


@dataclass(frozen=True, slots=True)
class DeltaCase:
    """One step, with the `sequences` and `bucket` of a `Case`."""

    sequences: Sequence[tuple[int, int]]
    bucket: tuple[int, int] | None = None
    key_heads: int = 2
    ratio: int = 2
    key_dim: int = 6
    value_dim: int = 10
    taps: int = 4
    skipped_floats: int = 0  # at the pool's front, and never touched

    @property
    def channels(self):
        return self.key_heads * (2 * self.key_dim + self.ratio * self.value_dim)

    @property
    def head_floats(self):
        return self.ratio * self.key_dim * self.value_dim + (self.taps - 1) * self.channels // self.key_heads

    def rule(self, device):
        value_heads = self.key_heads * self.ratio
        return DeltaRule(
            key_heads=self.key_heads,
            ratio=self.ratio,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            conv_weight=torch.randn(self.channels, self.taps, device=device),
            decay_rate=-torch.rand(value_heads, device=device) / 4,
            dt_bias=torch.randn(value_heads, device=device),
        )


def _slots(case, device):
    """The step's metadata and its starting slots. Every third page has no slot, unless a step ends in it."""
    metadata, _ = make_metadata(Case(case.sequences, page_size=PAGE_SIZE, bucket=case.bucket), device)
    table, starting, used = metadata.page_table.zero_(), [], 0
    for row, (context, new) in enumerate(case.sequences):
        start, last = (context - new - 1) // PAGE_SIZE, (context - 1) // PAGE_SIZE
        for page in range(max(start, 0), last + 1):
            if page in (start, last) or page % 3 != 2:
                table[row, page] = used = used + 1
                starting += [used] * (page == start)
    return metadata, starting


def delta_errors(case, dtype, device):
    """Each `row_error` in units of its tolerance. Slots that the step does not start from begin as NaN."""
    torch.manual_seed(0)
    rule, (metadata, starting) = case.rule(device), _slots(case, device)
    table, slot = metadata.page_table, (case.key_heads, case.head_floats)
    expected = torch.full((int(table.max()) + 1, *slot), math.nan, device=device)
    expected[starting] = torch.randn(len(starting), *slot, device=device)
    skipped = -(-case.skipped_floats // math.prod(slot))
    pool = torch.empty(skipped + len(expected), *slot, device=device)
    used = pool[skipped:].copy_(expected)
    far = replace(metadata, page_table=table + skipped * (table > 0)) if skipped else metadata

    qkv = torch.randn(len(metadata.slots), case.channels, device=device).to(dtype)
    b, a = (2 * torch.randn(len(qkv), 2 * len(rule.dt_bias), device=device)).to(dtype).chunk(2, dim=1)
    a[-1, 0] = 100  # Its exponential is beyond float32.
    out = CudaKernels().gated_delta(qkv, b, a, rule, pool, far)
    mixed = ReferenceKernels().gated_delta(qkv.float(), b, a, rule, expected, metadata)
    return {
        "gated_delta": row_error(out, mixed) / TOLERANCE[dtype],
        "states": row_error(used, expected) / TOLERANCE[torch.float32],
    }
