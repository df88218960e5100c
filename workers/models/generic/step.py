"""What Baton's layers inside a transformers model know of the step that is running."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from workers.kernels.interface import AttentionMetadata

# (queries, keys, values, metadata, cache), each of the three as [T, heads, dim]
Attend = Callable[[Tensor, Tensor, Tensor, AttentionMetadata, Sequence[Tensor]], Tensor]


class Step:
    """One model's. Not every family passes extra arguments down to its layers, so they hold this instead."""

    metadata: AttentionMetadata
    cache: Sequence[Tensor]
    attention: Iterator[Attend]  # A module may attend several times, so layers go by the order of the calls.
    rotations: dict[int, tuple[Tensor, Tensor, AttentionMetadata]]  # See `FusedAttention`.
