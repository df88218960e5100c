"""The Llama-family decoder, as one tensor-parallel rank of it.

QKV and gate/up are split by output and the two projections after them by input, which leaves two
all-reduces a layer. The embedding and the head are split by vocabulary.
"""

import ctypes
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cluster.errors import SetupError
from cluster.model.sharding import Shard, vocab_width
from cluster.model.spec import ModelSpec
from workers.kernels.interface import AttentionMetadata, HeadNorm, Kernels, Layer, Linear
from workers.layers.rope import rope_table
from workers.layers.weights import Weights, WeightSlice
from workers.process.groups import Group

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Decoder:
    """`group` is None when `shard` is the whole model. `positions` is the longest context it will see."""

    def __init__(
        self,
        spec: ModelSpec,
        shard: Shard,
        group: Group | None,
        kernels: Kernels,
        weights: Weights,
        *,
        dtype: torch.dtype,
        device: torch.device,
        positions: int,
    ) -> None:
        self.spec, self.shard, self.group, self.kernels = spec, shard, group, kernels
        self.dtype, self.device = dtype, device
        loader = _Loader(spec, shard, kernels, weights, dtype, device)
        # The largest tensors come first, so that their temporary copies do not add to the peak.
        self.embedding, self.head = loader.embedding_and_head()
        self.layers = []
        for index in range(spec.layers):
            self.layers.append(loader.layer(index))
            _release_freed_memory()
        self.final_norm = loader.vector("model.norm.weight", spec.hidden_size)
        self.cos_sin = rope_table(spec.rope, spec.head_dim, positions).to(device)
        self.weight_bytes = loader.loaded_bytes
        self.fused = None
        if group is None:
            self.fused = kernels.fuse(self.layers, self.final_norm, self.cos_sin, spec.norm_eps)

    def empty_cache(self, pages: int, page_size: int) -> Tensor:
        """On a CPU, the system backs a page with memory only once it is written."""
        shape = (self.spec.layers, 2, pages, len(self.shard.kv_heads), page_size, self.spec.head_dim)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def forward(
        self, token_ids: Tensor, metadata: AttentionMetadata, cache: Tensor, rows: Tensor | None = None
    ) -> Tensor:
        """`[T] -> [T, hidden]`, writing the tokens' KV to the cache.

        Given int32 `rows [R]`, the result is those rows alone, and the others skip most of the last layer.
        """
        return (self.fused or self.run_layers)(self._embed(token_ids), metadata, cache, rows)

    def run_layers(
        self, embedded: Tensor, metadata: AttentionMetadata, cache: Tensor, rows: Tensor | None
    ) -> Tensor:
        """The model one kernel at a time, which is what a back end's fused `Stack` must equal."""
        kernels, eps = self.kernels, self.spec.norm_eps
        residual, update = embedded, None
        for layer, layer_cache in zip(self.layers, cache.unbind(), strict=True):
            x = kernels.add_rms_norm(residual, update, layer.attention_norm, eps)
            x = kernels.rope_and_store(layer.qkv(x), self.cos_sin, layer.head_norm, layer_cache, metadata)
            x = kernels.attention(x, layer_cache, metadata, layer.window)  # [T, heads * head_dim]
            if rows is not None and layer is self.layers[-1]:
                x, residual = x.index_select(0, rows), residual.index_select(0, rows)
                if len(rows) == 0:
                    return residual
            update = self._sum_ranks(layer.output(x))
            x = kernels.add_rms_norm(residual, update, layer.mlp_norm, eps)
            x = layer.gate_up(x)  # [T, mlp]
            update = self._sum_ranks(layer.down(x))
        return kernels.add_rms_norm(residual, update, self.final_norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        """`[R, hidden] -> [R, vocabulary]`, whole on every rank."""
        logits = self.head(hidden)
        if self.group is None:
            return logits
        rows, width = len(hidden), vocab_width(self.spec, self.shard.size)
        if logits.shape[1] < width:
            logits = F.pad(logits, (0, width - logits.shape[1]))
        gathered = logits.new_empty(self.shard.size * rows, width)
        self.group._allgather_base(gathered, logits).wait()
        return gathered.view(-1, rows, width).transpose(0, 1).flatten(1)[:, : self.spec.vocab_size]

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self.group is None:
            return self.embedding.index_select(0, token_ids)
        local = token_ids - self.shard.vocab.start
        held = local.clamp(0, len(self.shard.vocab) - 1)
        rows = self.embedding.index_select(0, held)
        return self._sum_ranks(rows.masked_fill_((held != local).unsqueeze(1), 0))

    def _sum_ranks(self, partial: Tensor) -> Tensor:
        if self.group is not None:
            self.group.allreduce([partial]).wait()  # With NCCL the stream waits, not the host.
        return partial


@dataclass(slots=True)
class _Loader:
    """Knows the checkpoint's names, and which slice of each tensor is this rank's."""

    spec: ModelSpec
    shard: Shard
    kernels: Kernels
    weights: Weights
    dtype: torch.dtype
    device: torch.device
    loaded_bytes: int = 0

    def embedding_and_head(self) -> tuple[Tensor, Linear]:
        shape, vocab = (self.spec.vocab_size, self.spec.hidden_size), self.shard.vocab
        embedding = self._stack(WeightSlice(EMBEDDING, shape, vocab))
        if not self.spec.tied:
            return embedding, self.kernels.linear(self._stack(WeightSlice(HEAD, shape, vocab)), None)
        if HEAD in self.weights:
            sample = torch.empty_like(embedding[:64])
            self.weights.fill(sample, WeightSlice(HEAD, shape, vocab[:64]))
            if not torch.equal(sample, embedding[:64]):
                raise SetupError(f"config.json sets tie_word_embeddings, but {HEAD} differs from {EMBEDDING}")
        return embedding, self.kernels.linear(embedding, None)

    def layer(self, index: int) -> Layer:
        spec, shard, dim = self.spec, self.shard, self.spec.head_dim
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        queries = spec.heads * dim, range(shard.heads.start * dim, shard.heads.stop * dim)
        keys = spec.kv_heads * dim, range(shard.kv_heads.start * dim, shard.kv_heads.stop * dim)
        inner = spec.mlp_size, shard.mlp
        head_norm = None
        if spec.head_norm:
            query_norm, key_norm = (self.vector(f"{attention}.{x}_norm.weight", dim) for x in "qk")
            head_norm = HeadNorm(query_norm, key_norm, spec.norm_eps)
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        return Layer(
            attention_norm=self.vector(f"{prefix}.input_layernorm.weight", spec.hidden_size),
            qkv=self.kernels.linear(*self._split_outputs(qkv, spec.qkv_bias)),
            head_norm=head_norm,
            window=spec.windows[index],
            output=self._split_inputs(f"{attention}.o_proj", *queries, spec.output_bias),
            mlp_norm=self.vector(f"{prefix}.post_attention_layernorm.weight", spec.hidden_size),
            gate_up=self.kernels.gated_linear(*self._split_outputs(gate_up, spec.mlp_bias)),
            down=self._split_inputs(f"{mlp}.down_proj", *inner, spec.mlp_bias),
        )

    def vector(self, name: str, length: int) -> Tensor:
        return self._stack(WeightSlice(name, (length,), range(length)))

    def _split_outputs(
        self, parts: dict[str, tuple[int, range]], biased: bool
    ) -> tuple[Tensor, Tensor | None]:
        """One weight and bias for projections of one input. A part gives its width and this rank's rows."""
        hidden = self.spec.hidden_size
        matrices = [
            WeightSlice(f"{name}.weight", (width, hidden), keep) for name, (width, keep) in parts.items()
        ]
        biases = [WeightSlice(f"{name}.bias", (width,), keep) for name, (width, keep) in parts.items()]
        return self._stack(*matrices), self._stack(*biases) if biased else None

    def _split_inputs(self, name: str, width: int, keep: range, biased: bool) -> Linear:
        """The ranks' outputs are summed, so only one of them adds the bias."""
        hidden = self.spec.hidden_size
        bias = self.vector(f"{name}.bias", hidden) if biased and self.shard.rank == 0 else None
        return self.kernels.linear(
            self._stack(WeightSlice(f"{name}.weight", (hidden, width), keep, dim=1)), bias
        )

    def _stack(self, *slices: WeightSlice) -> Tensor:
        rows = [part.kept_shape[0] for part in slices]
        stacked = torch.empty((sum(rows), *slices[0].kept_shape[1:]), dtype=self.dtype, device=self.device)
        for out, part in zip(stacked.split(rows), slices, strict=True):
            self.weights.fill(out, part)
        self.loaded_bytes += stacked.nbytes
        return stacked


def _release_freed_memory() -> None:
    """Packing a weight leaves a hole in glibc's heap. Left resident, the holes add a tenth to the weights."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
