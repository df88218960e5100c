"""All that the runner knows of a model."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from workers.kernels.interface import AttentionMetadata
from workers.layers.embedding import Embedding
from workers.layers.taps import Taps


class Model(Protocol):
    """One tensor-parallel rank of a model. Every rank makes the same calls in the same order."""

    hidden_size: int  # of what `forward` returns
    capturable: bool  # whether `forward` never waits for the device, so that a CUDA graph can hold it

    def forward(
        self, token_ids: Tensor, metadata: AttentionMetadata, cache: Sequence[Tensor], rows: Tensor | None
    ) -> Tensor:
        """Writes the tokens' KV to `cache`, and returns the hidden states of int32 `rows`, or of all tokens.

        A back end records this once and replays it, so it must not branch on a tensor's size or values.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """`[R, hidden] -> [R, vocabulary]`, or a reranker's `[R, 1]`."""


@runtime_checkable
class Decoder(Model, Protocol):
    """A model that an EAGLE-3 head can draft for."""

    embedding: Embedding

    def tap(self, taps: Taps) -> None:
        """Makes `forward` fill `taps`. It is called before `forward` is recorded."""
