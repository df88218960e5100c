"""Cutting a rank's part out of packed codes and their scales."""

import torch
from torch import Tensor

from cluster.model.quantization import WeightScheme


def covering(keep: range, unit: int) -> range:
    """The runs of `unit` items that hold the items `keep`."""
    return range(keep.start // unit, -(-keep.stop // unit))


def cut(items: Tensor, keep: range, unit: int) -> Tensor:
    """The columns `keep`, from a tensor that has the columns of `covering(keep, unit)`."""
    return items.narrow(1, keep.start % unit, len(keep))


def stored_groups(scheme: WeightScheme, columns: range) -> Tensor:
    """For each group of a rank's slice, the group of the whole weight that it lies in."""
    starts = torch.arange(columns.start, columns.stop, scheme.group_within(columns))
    return starts // (scheme.group_size or columns.stop)


def pack_nibbles(values: Tensor) -> Tensor:
    """`[N, K] -> [N, K / 2]` of uint8, with the low nibble first."""
    return (values[:, 0::2] | values[:, 1::2] << 4).contiguous()


def unpack_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
