"""Multi-head latent attention (MLA), which caches one compressed latent for a token instead of its heads.

The projection that would expand latents into keys and values is applied to the queries and to the result
instead. Every rank therefore keeps the whole latent, and its own heads' part of that projection.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from workers.kernels.interface import AttentionMetadata
from workers.layers.context import BuildContext
from workers.layers.linear import Axis, Projection


class LatentAttention:
    def __init__(
        self,
        context: BuildContext,
        expansion: Projection,
        heads: int,
        key_dim: int,
        value_dim: int,
        scale: float,
    ) -> None:
        """`expansion` gives each of the rank's `heads` its key, less the rotary part, and then its value."""
        weight = context.dense_weight(expansion).unflatten(0, (heads, -1))
        self._to_keys = weight[:, :-value_dim].contiguous()  # [heads, unrotated part of key_dim, latent]
        self._to_values = weight[:, -value_dim:].mT.contiguous()  # [heads, latent, value_dim]
        _, self._unrotated, self._latent_dim = self._to_keys.shape
        self._entry = context.add_cache("latent", Axis.whole(1), self._latent_dim + key_dim - self._unrotated)
        self._kernels, self._scale = context.kernels, scale

    def __call__(
        self,
        queries: Tensor,
        latents: Tensor,
        rotary: Tensor,
        metadata: AttentionMetadata,
        cache: Sequence[Tensor],
    ) -> Tensor:
        """`queries [T, heads, key_dim] -> [T, heads, value_dim]`. Latents and rotary keys have one head."""
        absorbed = torch.bmm(queries[:, :, : self._unrotated].transpose(0, 1), self._to_keys).transpose(0, 1)
        mixed = self._kernels.latent_attention(
            torch.cat([absorbed, queries[:, :, self._unrotated :]], dim=2).contiguous(),
            torch.cat([latents, rotary], dim=2).flatten(1),
            *self._entry.select(cache, metadata),
            self._latent_dim,
            self._scale,
        )
        return torch.bmm(mixed.transpose(0, 1), self._to_values).transpose(0, 1).contiguous()
