"""Each CPU kernel's call as data: a job, which is run at once or kept in a replay.

A function here checks its tensors, takes its output from `empty`, and lists the fields of the kernel's
struct in `native/jobs.h`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, get_num_threads
from torch.fx import Proxy

from cluster.errors import SetupError
from workers.kernels.cpu import library
from workers.kernels.cpu.library import (
    MAX_CONVOLVED,
    MAX_HEAD_DIM,
    PAGE_SIZE,
    address,
    cache_fields,
    cache_type_code,
    sequences_fields,
    type_code,
)
from workers.kernels.interface import AttentionMetadata, DeltaRule, KvScales, Scoring

Empty = Callable[..., Tensor]  # Takes a shape, as `Tensor.new_empty` does.


class Job(NamedTuple):
    kernel: str  # the name of a function of the compiled module
    fields: tuple[int | float, ...]
    out: Tensor


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """A linear layer's weight and bias, in the order that the GEMM reads them."""

    tensors: tuple[Tensor, ...]  # what `fields` points into
    dtype: torch.dtype  # of the activations
    outputs: int
    inputs: int
    fields: tuple[int, ...]  # of the C struct `Matrix`
    takes_integers: bool = False  # Its input is rounded a whole row at a time, so no GEMM can stage it.


def launch(build: int, describe: Callable[..., Job], x: Tensor, *args: object) -> Tensor:
    """Runs a job, or records this call. While recording, `x` is a proxy, so only it is looked at."""
    if isinstance(x, Proxy):
        return cast(Tensor, x.tracer.create_proxy("call_function", launch, (build, describe, x, *args), {}))
    kernel, fields, out = describe(x.new_empty, x, *args)
    getattr(library.native, kernel)(build, get_num_threads(), *fields)
    return out


def linear(empty: Empty, x: Tensor, matrix: PackedMatrix, gelu: bool = False) -> Job:
    dtype, rows = activation_type(x, matrix.dtype), x.shape[0]
    source, out = address("x", x, dtype, (rows, matrix.inputs)), empty(rows, matrix.outputs)
    return Job("linear", (*matrix.fields, source, out.data_ptr(), type_code(dtype), rows, gelu), out)


def add_rms_norm(empty: Empty, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Job:
    dtype = residual.dtype
    rows, width = shape = residual.shape
    out = empty(rows, width)
    fields = (
        address("residual", residual, dtype, shape),
        0 if update is None else address("update", update, dtype, shape),
        address("weight", weight, dtype, (width,)),
        out.data_ptr(),
        type_code(dtype),
        rows,
        width,
        float(eps),
    )
    return Job("add_rms_norm", fields, out)


def add_layer_norm(
    empty: Empty, residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Job:
    dtype = residual.dtype
    rows, width = shape = residual.shape
    out = empty(rows, width)
    fields = (
        address("residual", residual, dtype, shape),
        address("update", update, dtype, shape),
        address("weight", weight, dtype, (width,)),
        address("bias", bias, dtype, (width,)),
        *(out.data_ptr(), type_code(dtype), rows, width, float(eps)),
    )
    return Job("add_layer_norm", fields, out)


def silu_mul(empty: Empty, gate_up: Tensor) -> Job:
    dtype, rows, width = gate_up.dtype, gate_up.shape[0], gate_up.shape[1] // 2
    source, out = address("gate_up", gate_up, dtype, (rows, 2 * width)), empty(rows, width)
    return Job("silu_mul", (source, out.data_ptr(), type_code(dtype), rows, width), out)


def select_rows(empty: Empty, x: Tensor, rows: Tensor) -> Job:
    (source_rows, width), count = x.shape, rows.shape[0]
    source, out = address("x", x, x.dtype, (source_rows, width)), empty(count, width)
    indices = address("rows", rows, torch.int32, (count,))
    return Job("select_rows", (source, out.data_ptr(), indices, count, source_rows, width * x.itemsize), out)


def rope_and_store(
    empty: Empty,
    qkv: Tensor,
    cos_sin: Tensor,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    layer_cache: Tensor,
    metadata: AttentionMetadata,
    scales: KvScales,
) -> Job:
    _, _, _, kv_heads, dim, _, _ = cache = cache_fields(layer_cache, (), scales)
    dtype = activation_type(qkv, layer_cache.dtype)
    (tokens, width), max_positions = qkv.shape, cos_sin.shape[0]
    heads = max(width // dim - 2 * kv_heads, 1)
    queries = empty(tokens, heads, dim)
    fields = (
        *cache,
        address("qkv", qkv, dtype, (tokens, (heads + 2 * kv_heads) * dim)),
        0 if query_weight is None else address("query_weight", query_weight, dtype, (dim,)),
        0 if key_weight is None else address("key_weight", key_weight, dtype, (dim,)),
        address("cos_sin", cos_sin, torch.float32, (max_positions, dim)),
        address("positions", metadata.positions, torch.int32, (tokens,)),
        address("slots", metadata.slots, torch.int32, (tokens,)),
        queries.data_ptr(),
        type_code(dtype),
        tokens,
        heads,
        max_positions,
        float(eps),
    )
    return Job("rope_and_store", fields, queries)


def store(
    empty: Empty,
    keys: Tensor,
    values: Tensor,
    layer_cache: Tensor,
    metadata: AttentionMetadata,
    scales: KvScales,
) -> Job:
    _, _, _, kv_heads, dim, _, _ = cache = cache_fields(layer_cache, (), scales)
    dtype, tokens = activation_type(keys, layer_cache.dtype), keys.shape[0]
    fields = (
        *cache,
        address("keys", keys, dtype, (tokens, kv_heads, dim)),
        address("values", values, dtype, (tokens, kv_heads, dim)),
        address("slots", metadata.slots, torch.int32, (tokens,)),
        type_code(dtype),
        tokens,
    )
    return Job("store", fields, layer_cache)


def attention(
    empty: Empty,
    queries: Tensor,
    layer_cache: Tensor,
    metadata: AttentionMetadata,
    window: int,
    scales: KvScales,
    scoring: Scoring,
) -> Job:
    _, _, _, kv_heads, dim, _, _ = cache = cache_fields(layer_cache, (), scales)
    dtype = activation_type(queries, layer_cache.dtype)
    tokens, heads, _ = queries.shape
    if heads % kv_heads or window < 0:
        raise ValueError(f"cannot attend with {heads} heads, {kv_heads} KV heads and a window of {window}")
    out = empty(tokens, heads * dim)
    fields = (
        *cache,
        *sequences_fields(metadata),
        address("queries", queries, dtype, (tokens, heads, dim)),
        out.data_ptr(),
        type_code(dtype),
        tokens,
        heads,
        int(window),
        float(scoring.scale or dim**-0.5),
        float(scoring.soft_cap),
        0 if scoring.sinks is None else address("sinks", scoring.sinks, torch.float32, (heads,)),
    )
    return Job("attention", fields, out)


def encoder_attention(empty: Empty, qkv: Tensor, heads: int, metadata: AttentionMetadata) -> Job:
    dtype, tokens, dim, count = qkv.dtype, len(qkv), qkv.shape[1] // (3 * heads), len(metadata.context_lens)
    if dim % 2 or not 0 < dim <= MAX_HEAD_DIM:
        raise SetupError(f"the CPU kernels need an even head size up to {MAX_HEAD_DIM}, not {dim}")
    out = empty(tokens, heads * dim)
    fields = (
        *(address("query_starts", metadata.query_starts, torch.int32, (count + 1,)), count),
        address("qkv", qkv, dtype, (tokens, 3 * heads * dim)),
        *(out.data_ptr(), type_code(dtype), tokens, heads, dim),
    )
    return Job("encoder_attention", fields, out)


def latent_attention(
    empty: Empty,
    queries: Tensor,
    latents: Tensor,
    layer_cache: Tensor,
    metadata: AttentionMetadata,
    value_dim: int,
    scale: float,
) -> Job:
    dtype, (tokens, heads, _) = activation_type(queries, layer_cache.dtype), queries.shape
    pages, _, width = layer_cache.shape
    if not 0 < value_dim <= width <= MAX_HEAD_DIM:
        raise SetupError(
            f"the CPU kernels need latents of up to {MAX_HEAD_DIM} elements that hold their values, "
            f"not {width} with values of {value_dim}"
        )
    tiles = address("the cache", layer_cache, layer_cache.dtype, (pages, PAGE_SIZE, width))
    out = empty(tokens, heads, value_dim)
    fields = (
        address("latents", latents, dtype, (tokens, width)),
        address("slots", metadata.slots, torch.int32, (tokens,)),
        value_dim,
        *(tiles, cache_type_code(layer_cache.dtype), pages, 1, width, 1.0, 1.0),
        *sequences_fields(metadata),
        address("queries", queries, dtype, (tokens, heads, width)),
        *(out.data_ptr(), type_code(dtype), tokens, heads),
        *(0, float(scale), 0.0, 0),  # no window, soft cap or sinks
    )
    return Job("latent_attention", fields, out)


def gated_delta(
    empty: Empty,
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    rule: DeltaRule,
    states: Tensor,
    metadata: AttentionMetadata,
) -> Job:
    heads, ratio, key_dim, value_dim = sizes = rule.key_heads, rule.ratio, rule.key_dim, rule.value_dim
    dtype, tokens, slots, taps = qkv.dtype, qkv.shape[0], states.shape[0], rule.conv_weight.shape[1]
    channels, value_heads = 2 * key_dim + ratio * value_dim, heads * ratio
    if min(*sizes, taps) < 1 or key_dim > MAX_HEAD_DIM or taps * channels > MAX_CONVOLVED:
        raise SetupError(
            f"the CPU kernels cannot run the delta rule with keys of {key_dim}, "
            f"{ratio} values of {value_dim} and {taps} taps"
        )
    floats = ratio * key_dim * value_dim + (taps - 1) * channels
    out = empty(tokens, value_heads * value_dim)
    fields = (
        *sequences_fields(metadata),
        address("qkv", qkv, dtype, (tokens, heads * channels)),
        address("b", b, dtype, (tokens, value_heads)),
        address("a", a, dtype, (tokens, value_heads)),
        address("conv_weight", rule.conv_weight, torch.float32, (heads * channels, taps)),
        address("decay_rate", rule.decay_rate, torch.float32, (value_heads,)),
        address("dt_bias", rule.dt_bias, torch.float32, (value_heads,)),
        address("states", states, torch.float32, (slots, heads, floats)),
        *(out.data_ptr(), type_code(dtype), tokens, slots, *sizes, taps),
    )
    return Job("gated_delta", fields, out)


def activation_type(x: Tensor, stored: torch.dtype) -> torch.dtype:
    """Activations have the type of the weights or cache, or are float32, as they are in a replay.

    An FP8 cache takes any.
    """
    dtype = x.dtype
    return dtype if dtype is stored or dtype is torch.float32 or stored is torch.float8_e4m3fn else stored
