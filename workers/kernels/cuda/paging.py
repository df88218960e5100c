"""Kernels that move KV between pages and dense tensors, for the model and for KV transfer."""

# To Triton an annotation is an instruction, so a kernel annotates only its constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.cuda.codes import for_kernel, narrow
from workers.kernels.cuda.tiling import power_of_two
from workers.kernels.interface import UNSCALED, AttentionMetadata, HeadNorm, KvScales

ROPE_HEADS = 16  # a program
STORE_BLOCK = 1024  # elements a program
COPY_TOKENS = 32  # a program


@triton.jit
def slot_offset(page, within, head, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr):
    """Where a token's head starts among one layer's keys. It passes 2**31 in a large pool."""
    return page.to(tl.int64) * (KV_HEADS * PAGE * DIM) + (head * PAGE + within) * DIM


@triton.jit(do_not_specialize=["positions", "slots"])
def rope_and_store_kernel(
    qkv, cos_sin, query_weight, key_weight, eps, positions, slots, queries, cache, values_offset,
    key_scale, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    """One token's block of heads, counted through the queries, the keys and the values."""
    half: tl.constexpr = DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_HALF)[None, :]
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    in_half = column < half
    inside = (head < HEADS + 2 * KV_HEADS) & in_half

    slot = tl.load(slots + token)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * DIM + column
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM + column
    low = tl.load(source, inside, other=0.0).to(tl.float32)
    high = tl.load(source + half, inside, other=0.0).to(tl.float32)
    cos = tl.load(angles, in_half, other=0.0)
    sin = tl.load(angles + half, in_half, other=0.0)

    x, y = low, high
    if query_weight is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, axis=1)[:, None] / DIM + eps)
        x *= scale * _head_weight(query_weight + column, key_weight + column, is_query, in_half)
        y *= scale * _head_weight(query_weight + half + column, key_weight + half + column, is_query, in_half)
    low = tl.where(is_value, low, x * cos - y * sin)
    high = tl.where(is_value, high, y * cos + x * sin)

    target = queries + (token * HEADS + head) * DIM + column
    tl.store(target, low, inside & is_query)
    tl.store(target + half, high, inside & is_query)

    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    offset = slot_offset(slot // PAGE, slot % PAGE, kv_head, KV_HEADS, PAGE, DIM)
    target = cache + offset + is_value.to(tl.int64) * values_offset + column
    kept = inside & (tl.where(is_query, -1, slot) >= 0)
    stored: tl.constexpr = cache.dtype.element_ty
    if stored.primitive_bitwidth == 8:
        divisor = tl.where(is_value, value_scale, key_scale)
        low, high = low / divisor, high / divisor
    tl.store(target, narrow(low, stored), kept)
    tl.store(target + half, narrow(high, stored), kept)


@triton.jit
def _head_weight(for_queries, for_keys, is_query, mask):
    weight = tl.where(is_query, tl.load(for_queries, mask, other=0.0), tl.load(for_keys, mask, other=0.0))
    return weight.to(tl.float32)


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    norm: HeadNorm | None,
    layer_cache: Tensor,
    metadata: AttentionMetadata,
    scales: KvScales = UNSCALED,
) -> Tensor:
    _, _, kv_heads, page_size, dim = layer_cache.shape
    tokens, all_heads = qkv.shape[0], qkv.shape[1] // dim
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, dim)
    weights = (norm.query_weight, norm.key_weight, norm.eps) if norm else (None, None, 0.0)
    rope_and_store_kernel[tokens, -(-all_heads // ROPE_HEADS)](
        qkv, cos_sin, *weights, metadata.positions, metadata.slots, queries,
        for_kernel(layer_cache), layer_cache.stride(0), float(scales.key), float(scales.value),
        heads, kv_heads, page_size, dim, ROPE_HEADS, power_of_two(dim // 2), num_warps=4,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["slots"])
def store_kernel(
    keys, values, slots, cache, values_offset, key_scale, value_scale,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A block of one token's keys, and of its values if it has any."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + token)
    kept = (column < KV_HEADS * DIM) & (slot >= 0)
    source = token * (KV_HEADS * DIM) + column
    target = cache + slot_offset(slot // PAGE, slot % PAGE, column // DIM, KV_HEADS, PAGE, DIM) + column % DIM
    _store_scaled(keys + source, target, key_scale, kept)
    if values is not None:
        _store_scaled(values + source, target + values_offset, value_scale, kept)


@triton.jit
def _store_scaled(source, target, scale, mask):
    x = tl.load(source, mask, other=0.0).to(tl.float32)
    if target.dtype.element_ty.primitive_bitwidth == 8:
        x /= scale
    tl.store(target, narrow(x, target.dtype.element_ty), mask)


def store(
    keys: Tensor,
    values: Tensor,
    layer_cache: Tensor,
    metadata: AttentionMetadata,
    scales: KvScales = UNSCALED,
) -> None:
    _, _, kv_heads, page_size, dim = layer_cache.shape
    store_kernel[len(keys), -(-kv_heads * dim // STORE_BLOCK)](
        keys.contiguous(), values.contiguous(), metadata.slots, for_kernel(layer_cache),
        layer_cache.stride(0), float(scales.key), float(scales.value),
        kv_heads, page_size, dim, STORE_BLOCK, num_warps=4,
    )  # fmt: skip


def store_latents(latents: Tensor, layer_cache: Tensor, metadata: AttentionMetadata) -> None:
    _, page_size, width = layer_cache.shape
    store_kernel[len(latents), -(-width // STORE_BLOCK)](
        latents.contiguous(), None, metadata.slots, for_kernel(layer_cache), 0, 1.0, 1.0,
        1, page_size, width, STORE_BLOCK, num_warps=4,
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots", "count", "first_head"])
def copy_kernel(
    cache, plane_stride, slots, count, first_head, chunk,
    TO_CHUNK: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """A block of tokens of one head in one plane, which is a layer's keys or its values."""
    token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    plane, head = tl.program_id(1).to(tl.int64), tl.program_id(2)
    column = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (token < count) & (column < DIM)
    slot = tl.load(slots + token, token < count, other=0)
    offset = slot_offset(slot // PAGE, slot % PAGE, first_head + head, KV_HEADS, PAGE, DIM)
    paged = cache + plane * plane_stride + offset + column
    dense = chunk + ((head * tl.num_programs(1) + plane) * count + token) * DIM + column
    if TO_CHUNK:
        tl.store(dense, tl.load(paged, inside), inside)
    else:
        tl.store(paged, tl.load(dense, inside), inside)


def gather(cache: Tensor, slots: Tensor, out: Tensor) -> None:
    _copy(cache, slots, 0, out, to_chunk=True)


def scatter(cache: Tensor, slots: Tensor, first_head: int, kv: Tensor) -> None:
    _copy(cache, slots, first_head, kv, to_chunk=False)


def _copy(cache: Tensor, slots: Tensor, first_head: int, chunk: Tensor, to_chunk: bool) -> None:
    layers, _, _, kv_heads, page_size, dim = cache.shape
    heads, count = chunk.shape[0], slots.shape[0]
    # The kernel checks no bounds, and these sizes come from another process.
    if chunk.shape[1:] != (layers, 2, count, dim) or not 0 <= first_head <= kv_heads - heads:
        raise ValueError(
            f"KV of shape {tuple(chunk.shape)} from head {first_head} does not match "
            f"{count} slots of a cache of shape {tuple(cache.shape)}"
        )
    if chunk.dtype != cache.dtype or not (chunk.is_contiguous() and cache.is_contiguous()):
        raise ValueError("KV and its cache must be contiguous and of one dtype")
    copy_kernel[-(-count // COPY_TOKENS), 2 * layers, heads](
        for_kernel(cache), cache.stride(1), slots, count, first_head, for_kernel(chunk),
        to_chunk, kv_heads, page_size, dim, COPY_TOKENS, power_of_two(dim), num_warps=4,
    )  # fmt: skip
