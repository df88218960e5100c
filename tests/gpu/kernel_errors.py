"""Runs the Triton kernels beside the reference kernels, which get the same inputs in float32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workers.kernels.cuda import CudaKernels
from workers.kernels.interface import UNSCALED, AttentionMetadata, HeadNorm, KvScales, Scoring
from workers.kernels.reference import ReferenceKernels

# The relative error allowed in any one row: a few roundings to the dtype.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
FP8 = torch.float8_e4m3fn
STORED_TOKENS = 12  # `store` treats every token alike, and the interpreter is slow.
PADDING = (0, 1)  # A CUDA graph pads its batch with this sequence.


@dataclass(frozen=True, slots=True)
class Case:
    """One step. A sequence is (context length, new tokens), and those with one new token come first."""

    sequences: Sequence[tuple[int, int]]
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    hidden: int = 80
    mlp: int = 1100
    page_size: int = 16
    window: int = 0
    head_norm: bool = False
    scale: float | None = None
    soft_cap: float = 0.0
    sinks: bool = False
    fp8_scales: tuple[float, float] | None = None  # for the keys and values of an FP8 cache
    layers: int = 2
    bucket: tuple[int, int] | None = None  # the tokens and sequences of a graph that serves any mix
    skipped_pages: int = 0  # Pages at the pool's front that are never touched, so a CPU never maps them.

    def beyond(self, elements: int, layers: int) -> "Case":
        """The same step in a pool of `layers` layers, each with `elements` keys before the first in use."""
        page = self.kv_heads * self.page_size * self.head_dim
        return replace(self, layers=layers, skipped_pages=-(-elements // page))


def row_error(actual: Tensor, expected: Tensor) -> float:
    """The worst relative error of any row; infinite if the two differ in where they hold NaN."""
    actual, expected = actual.float(), expected.float()
    if actual.shape != expected.shape or not torch.equal(actual.isnan(), expected.isnan()):
        return math.inf
    distance = (actual - expected).nan_to_num(posinf=math.inf, neginf=math.inf).norm(dim=-1)
    return (distance / expected.nan_to_num().norm(dim=-1).clamp(min=1e-20)).max().item()


def code_error(actual: Tensor, expected: Tensor) -> float:
    """The share of 8-bit codes that differ, as they may where a value lies halfway between two of them.

    It is infinite if any differ by more than one step.
    """
    steps = (actual.view(torch.int8).int() - expected.view(torch.int8).int()).abs()
    steps *= actual.float() != expected.float()  # Zero has two codes.
    return math.inf if steps.max() > 1 else steps.float().mean().item()


def _write_error(actual: Tensor, expected: Tensor) -> float:
    if actual.dtype == FP8:
        return code_error(actual, expected)
    return math.inf if row_error(actual, expected) else 0.0


def make_metadata(case: Case, device: torch.device) -> tuple[AttentionMetadata, list[int]]:
    """Deals out shuffled pages, leaving page 0 unwritten. Also returns the slots of the cached tokens.

    Page 0 takes the place of each page that has left the window.
    """
    size, sequences = case.page_size, list(case.sequences)
    if case.bucket:
        sequences.append((0, case.bucket[0] - sum(new for _, new in sequences)))
        sequences += [(0, 0)] * (case.bucket[1] - len(sequences))
    counts = [-(-context // size) for context, _ in sequences]
    free = (torch.randperm(sum(counts)) + 1).tolist()
    positions: list[int] = []
    slots: list[int] = []
    table, cached, starts = [], [], [0]
    for (context, new), count in zip(sequences, counts, strict=True):
        pages = [free.pop() for _ in range(count)]
        own = [pages[position // size] * size + position % size for position in range(context)]
        left = max(context - new + 1 - case.window, 0) // size if case.window else 0
        table.append([0] * left + pages[left:] + [0] * (max(counts) + 1 - count))
        positions += range(context - new, context) if context else [0] * new
        slots += own[context - new :] if context else [-1] * new
        cached += own[: context - new]
        starts.append(starts[-1] + new)

    def ints(values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    metadata = AttentionMetadata(
        positions=ints(positions),
        slots=ints(slots),
        query_starts=ints(starts),
        context_lens=ints([context for context, _ in sequences]),
        page_table=ints(table)[:, :-1],
        decode_count=None if case.bucket else sum(new == 1 for _, new in sequences),
        max_query_len=max(new for _, new in sequences),
    )
    return metadata, cached


def kernel_errors(case: Case, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    """Returns each kernel's `row_error`. A copy must be exact, so any error in one counts as infinite."""
    torch.manual_seed(0)
    return _rowwise_errors(case, dtype, device) | _paged_errors(case, dtype, device)


def latent_errors(case: Case, value_dim: int, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    """The latents are `case.head_dim` wide."""
    torch.manual_seed(0)
    metadata, cached = make_metadata(case, device)
    width, tokens, skipped = case.head_dim, len(metadata.slots), case.skipped_pages
    stored, exact = (FP8, FP8) if case.fp8_scales else (dtype, torch.float32)
    expected = torch.full(
        (int(metadata.page_table.max()) + 1, case.page_size, width), math.nan, device=device
    )
    expected.flatten(0, 1)[cached] = torch.randn(len(cached), width, device=device).to(stored).float()
    expected = expected.to(exact)
    pool = torch.empty(skipped + len(expected), case.page_size, width, dtype=stored, device=device)
    used = pool[skipped:].copy_(expected)
    queries = torch.randn(tokens, case.heads, width, device=device).to(dtype)
    latents = torch.randn(tokens, width, device=device).to(dtype)
    if case.fp8_scales:
        latents[0, 0] = 1000  # beyond FP8's range
    how = value_dim, case.scale or width**-0.5
    out = CudaKernels().latent_attention(queries, latents, pool, _moved(metadata, case), *how)
    attended = ReferenceKernels().latent_attention(queries.float(), latents.float(), expected, metadata, *how)
    return {"latent_attention": row_error(out, attended), "latent_write": _write_error(used, expected)}


def _moved(metadata: AttentionMetadata, case: Case) -> AttentionMetadata:
    """The same step, past the skipped pages."""
    if not case.skipped_pages:
        return metadata  # The original page table also tests strided rows.
    slots = torch.where(metadata.slots < 0, -1, metadata.slots + case.skipped_pages * case.page_size)
    return replace(metadata, slots=slots, page_table=metadata.page_table + case.skipped_pages)


def _rowwise_errors(case: Case, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    kernels, reference = CudaKernels(), ReferenceKernels()
    residual, update, weights = torch.randn(3, 3, case.hidden, device=device).to(dtype)
    gate_up = 4 * torch.randn(3, 2 * case.mlp, device=device).to(dtype)
    errors = {"silu_mul": row_error(kernels.silu_mul(gate_up), reference.silu_mul(gate_up.float()))}
    for name, added in (("rms_norm", None), ("add_rms_norm", update)):
        wide = residual.to(torch.float32, copy=True)
        expected = reference.add_rms_norm(wide, added, weights[0], 1e-2)
        errors[name] = row_error(kernels.add_rms_norm(residual, added, weights[0], 1e-2), expected)
        errors[f"{name}_residual"] = row_error(residual, wide)
    return errors


def _paged_errors(case: Case, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    kernels, reference = CudaKernels(), ReferenceKernels()
    dim, skipped = case.head_dim, case.skipped_pages
    metadata, cached = make_metadata(case, device)
    pages = 1 + sum(-(-context // case.page_size) for context, _ in case.sequences)
    tile = (case.kv_heads, case.page_size, dim)

    stored, scales = (FP8, KvScales(*case.fp8_scales)) if case.fp8_scales else (dtype, UNSCALED)
    exact = FP8 if case.fp8_scales else torch.float32  # the reference's cache

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device).to(dtype)

    def random_chunk(tokens: int) -> Tensor:
        chunk = random(case.kv_heads, case.layers, 2, tokens, dim)
        return (chunk / chunk.new_tensor([[[scales.key]], [[scales.value]]])).clamp(-448, 448).to(stored)

    expected = torch.full((case.layers, 2, pages, *tile), math.nan, device=device).to(exact)
    history = random_chunk(len(cached)).to(exact)
    reference.scatter(expected, torch.tensor(cached, dtype=torch.int32, device=device), 0, history)
    pool = torch.empty(case.layers, 2, skipped + pages, *tile, dtype=stored, device=device)
    used = pool[:, :, skipped:].copy_(expected)
    far = _moved(metadata, case)

    qkv = 2 * random(len(metadata.slots), (case.heads + 2 * case.kv_heads) * dim)
    angles = torch.rand(int(metadata.context_lens.max()), dim // 2, device=device) * math.tau
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    norm = HeadNorm(random(dim), random(dim), 1e-2) if case.head_norm else None
    queries = kernels.rope_and_store(qkv, cos_sin, norm, pool[-1], far, scales)
    rotated = reference.rope_and_store(qkv.float(), cos_sin, norm, expected[-1], metadata, scales)
    errors = {"rope": row_error(queries, rotated), "kv_write": row_error(used, expected)}
    if case.fp8_scales:
        errors["kv_write"] = code_error(used, expected)

    expected.copy_(used)
    # The sinks range from one that takes most of a softmax to one that takes none.
    sinks = torch.linspace(7, -2, case.heads, device=device)
    sinks[-1] = -math.inf
    how = case.window, scales, Scoring(case.scale, case.soft_cap, sinks if case.sinks else None)
    attended = reference.attention(queries.float(), expected[-1], metadata, *how)
    errors["attention"] = row_error(kernels.attention(queries, pool[-1], far, *how), attended)

    some = slice(STORED_TOKENS)
    keys, values = 2 * random(2, len(metadata.slots[some]), case.kv_heads, dim)
    kernels.store(keys, values, pool[-1], replace(far, slots=far.slots[some]), scales)
    near = replace(metadata, slots=metadata.slots[some])
    reference.store(keys.float(), values.float(), expected[-1], near, scales)
    errors["store"] = _write_error(used, expected)
    expected.copy_(used)

    slots, far_slots = metadata.slots[metadata.slots >= 0], far.slots[far.slots >= 0]
    chunk = random_chunk(len(slots))
    first_head = case.kv_heads // 2
    kernels.scatter(pool, far_slots, first_head, chunk[: case.kv_heads - first_head])
    reference.scatter(expected, slots, first_head, chunk[: case.kv_heads - first_head].to(exact))
    errors["scatter"] = math.inf if row_error(used, expected) else 0.0
    gathered = chunk.to(exact, copy=True)
    kernels.gather(pool, far_slots, chunk)
    reference.gather(expected, slots, gathered)
    errors["gather"] = math.inf if row_error(chunk, gathered) else 0.0
    return errors
