"""Each CPU kernel's call as data: a job, which is run at once or kept in a replay.

A function here checks its tensors, takes its output from `empty`, and lists the fields of the kernel's
struct in `native/jobs.h`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, get_num_threads

from workers.kernels.cpu import library
from workers.kernels.cpu.library import address, cache_fields, sequences_fields, type_code
from workers.kernels.interface import AttentionMetadata, KvScales
from workers.kernels.recording import recordable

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


def run(build: int, describe: Callable[..., Job], x: Tensor, *args: object) -> Tensor:
    job = describe(x.new_empty, x, *args)
    getattr(library.native, job.kernel)(build, get_num_threads(), *job.fields)
    return job.out


launch = recordable(run)


def linear(empty: Empty, x: Tensor, matrix: PackedMatrix) -> Job:
    dtype, rows = _activation_type(x, matrix.dtype), x.shape[0]
    source, out = address("x", x, dtype, (rows, matrix.inputs)), empty(rows, matrix.outputs)
    return Job("linear", (*matrix.fields, source, out.data_ptr(), type_code(dtype), rows), out)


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
    cache, (kv_heads, _, dim) = cache_fields(layer_cache, (), scales), layer_cache.shape[-3:]
    dtype = _activation_type(qkv, layer_cache.dtype)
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


def attention(
    empty: Empty,
    queries: Tensor,
    layer_cache: Tensor,
    metadata: AttentionMetadata,
    window: int,
    scales: KvScales,
) -> Job:
    cache, (kv_heads, _, dim) = cache_fields(layer_cache, (), scales), layer_cache.shape[-3:]
    dtype = _activation_type(queries, layer_cache.dtype)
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
    )
    return Job("attention", fields, out)


def _activation_type(x: Tensor, stored: torch.dtype) -> torch.dtype:
    """Activations have the type of the weights or cache, or are float32, as they are in a replay.

    An FP8 cache takes any.
    """
    return x.dtype if x.dtype is torch.float32 or stored is torch.float8_e4m3fn else stored
