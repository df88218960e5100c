"""The one account of a rank's memory, shared by the runner, `baton fit` and the check before start-up."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Literal

from cluster.config.settings import DECLARATIONS, GIB, PAGE_SIZE, Settings, flag
from cluster.errors import SetupError
from cluster.model import host_memory
from cluster.model.cache_spec import ITEM_BYTES, CacheSpec
from cluster.model.pools import PoolPlan
from cluster.model.sharding import Shard
from cluster.model.spec import ModelSpec
from cluster.model.transfer_budget import (
    CHANNEL_BYTES,
    channel_budget,
    directions,
    staging_budget,
    tier_budget,
)

MIB = 1 << 20
LEAST_KV_TOKENS = 1024  # A smaller pool serves nobody, unless it was asked for.

# Estimates of what cannot be worked out from a shape.
CUDA_CONTEXT_BYTES = 640 * MIB  # the context, loaded kernels and cuBLAS
TP_GROUP_BYTES = 384 * MIB
GRAPH_BYTES_PER_LAYER = 96 << 10
CAPTURE_WORKSPACE_BYTES = 32 * MIB  # cuBLAS takes one for each stream
HOST_PROCESS_BYTES = 300 * MIB  # Python with torch loaded
HOST_HEADROOM = 0.2  # of what is available, for the machine's other programs

SAMPLER_ROWS = 32  # Logprobs and a CPU's sampler work on this many rows of logits at a time.
LOGPROB_BYTES_PER_LOGIT = 24
HOST_SAMPLER_BYTES_PER_LOGIT = 48  # when it has to sort
GPU_SAMPLER_BYTES_PER_LOGIT = 8  # For every row of a batch, it keeps a float32 logit and a penalty count.

MAX_GRAPH_TOKENS = 2048  # A larger step hides its launches anyway, and its graph would take much memory.


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The settings that decide how much memory a rank needs beside its weights."""

    max_model_len: int
    max_batch_size: int
    max_step_tokens: int
    staging_tokens: int
    channel_count: int
    staging_buffers: int = 1
    tier_tokens: int = 0
    graph_tokens: int = 0  # A step with a prompt chunk runs as a CUDA graph up to this size.
    whole_inputs: bool = False  # See `PoolingSpec`. A step must then have room for the longest input.

    def pool_plan(self, cache: CacheSpec, page_size: int = PAGE_SIZE) -> PoolPlan:
        return PoolPlan(cache, page_size, self.max_batch_size, self.max_step_tokens)


def limits_of(settings: Settings, role: str, spec: ModelSpec, *, gpu: bool) -> Limits:
    sequences, tokens = settings.step_size(on_gpu=gpu)
    beside_streams = sequences + settings.local_prefill_budget(gpu)
    graph_tokens = {"prefill": 0, "colocated": tokens}.get(role, beside_streams)
    context, draft = (
        settings.context_limit(spec.max_positions, spec.pooling.max_tokens if spec.pooling else None),
        spec.draft,
    )
    if whole_inputs := bool(spec.pooling and spec.pooling.whole_inputs):
        _check_no_cache_settings(settings, spec)
    # Baton's own families take any position, however badly, but others may have a table of them.
    if draft and draft.model_impl != "native" and draft.max_positions < context:
        raise SetupError(
            f"the model of --speculate has only {draft.max_positions} positions: lower --max-model-len"
        )
    return Limits(
        max_model_len=context,
        max_batch_size=sequences,
        max_step_tokens=max(tokens, context) if whole_inputs else tokens,
        whole_inputs=whole_inputs,
        staging_tokens=staging_budget(settings, role, tokens),
        channel_count=channel_budget(settings, role),
        staging_buffers=len(directions(settings, role)),
        tier_tokens=tier_budget(settings, tokens),
        graph_tokens=min(graph_tokens, tokens, MAX_GRAPH_TOKENS),
    )


def _check_no_cache_settings(settings: Settings, spec: ModelSpec) -> None:
    is_encoder = spec.pooling and spec.pooling.is_encoder
    lacks = "an encoder has no KV cache" if is_encoder else "a model that pools every token caches no prefix"
    for name in ("kv_host_gib", "kv_disk", *(("kv_tokens", "kv_cache_dtype") if is_encoder else ())):
        if getattr(settings, name) != DECLARATIONS[name].default:
            raise SetupError(f"{flag(name)} cannot go with this model, because {lacks}: leave it out")


@dataclass(frozen=True, slots=True, kw_only=True)
class Footprint:
    """The bytes of one rank that are not the KV pool."""

    weights: int
    activations: int
    graphs: int
    channels: int
    staging: int
    runtime: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True, slots=True)
class Matrices:
    """Weights of one kind that a rank multiplies by."""

    role: Literal["dense", "experts", "head"]
    product: str  # the type that the device multiplies in
    count: int
    bytes: int
    share: float = 1.0  # of them that one token uses


@dataclass(frozen=True, slots=True)
class ShardSize:
    """What one rank's part of a model takes. `workers.models.loader.size_shard` measures it."""

    spec: ModelSpec
    shard: Shard
    item_bytes: int  # of an activation
    weight_bytes: int
    cache: CacheSpec
    matrices: tuple[Matrices, ...] = ()
    expert_width: int = 0  # the activations that a token needs while it is in its experts
    draft: "ShardSize | None" = None  # `weight_bytes` and `cache` include it, and nothing else does.


def graph_buckets(max_batch_size: int) -> list[int]:
    """The batch sizes that get a decode graph, ascending."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_batch_size, 64)]
    return [size for size in sizes if size < max_batch_size] + [max_batch_size]


def token_buckets(graph_tokens: int) -> list[int]:
    """The token counts that get a graph for steps with a prompt chunk, ascending."""
    sizes = [16, *range(32, 256, 32), *range(256, 512, 64), *range(512, graph_tokens, 128)]
    return [size for size in sizes if size < graph_tokens] + [graph_tokens] * (graph_tokens > 1)


def footprint(size: ShardSize, limits: Limits, *, gpu: bool) -> Footprint:
    """Weights and staging are exact; the rest are estimates, which a runner on a GPU mostly measures."""
    used = _model_footprint(size, limits, gpu=gpu)
    if not size.draft:
        return used
    draft, eagle3 = _model_footprint(size.draft, limits, gpu=gpu), size.draft.spec.eagle3
    tapped = (len(eagle3.taps) + 1) * size.spec.hidden_size * size.item_bytes if eagle3 else 0
    activations = used.activations + draft.activations + limits.max_step_tokens * tapped
    return replace(used, activations=activations, graphs=used.graphs + draft.graphs)


def _model_footprint(size: ShardSize, limits: Limits, *, gpu: bool) -> Footprint:
    spec, shard, item_bytes, batch = size.spec, size.shard, size.item_bytes, limits.max_batch_size
    attention_width = (3 * len(shard.heads) + 2 * len(shard.kv_heads)) * spec.head_dim
    activation_bytes = item_bytes if gpu else ITEM_BYTES["float32"]  # A CPU replay keeps float32.
    mlp_width = max(3 * len(shard.mlp), size.expert_width)
    per_token = (4 * spec.hidden_size + attention_width + mlp_width) * activation_bytes
    logit_bytes = item_bytes * (1 if shard.size == 1 else 3)
    # Prompt rows need logits of their own.
    logprobs = SAMPLER_ROWS * (logit_bytes + LOGPROB_BYTES_PER_LOGIT)
    if gpu:
        per_logit = batch * (logit_bytes + GPU_SAMPLER_BYTES_PER_LOGIT) + logprobs
    else:
        sampling = min(batch, SAMPLER_ROWS) * HOST_SAMPLER_BYTES_PER_LOGIT
        per_logit = batch * logit_bytes + max(sampling, logprobs)
    logits = 0 if spec.pooling else per_logit * spec.vocab_size
    rope_table = limits.max_model_len * spec.head_dim * 4
    page_tables = 2 * batch * math.ceil(limits.max_model_len / PAGE_SIZE) * 4  # as uploaded, and as read
    page_tables *= 1 + len(size.cache.retentions)
    graph_count = len(graph_buckets(batch)) + len(token_buckets(limits.graph_tokens))
    graphs = max(batch, limits.graph_tokens) * per_token + page_tables
    graphs += graph_count * spec.layers * GRAPH_BYTES_PER_LAYER
    staged_tokens = limits.staging_buffers * size.cache.staging_tokens(limits.staging_tokens)
    staged_tokens += size.cache.tier_staging_tokens(limits.tier_tokens, PAGE_SIZE)
    return Footprint(
        weights=size.weight_bytes,
        activations=max(limits.max_step_tokens, batch) * per_token + logits + rope_table,
        graphs=graphs + CAPTURE_WORKSPACE_BYTES if gpu else 0,
        channels=limits.channel_count * CHANNEL_BYTES if gpu else 0,
        staging=staged_tokens * size.cache.staged_token_bytes,
        runtime=CUDA_CONTEXT_BYTES + (shard.size > 1) * TP_GROUP_BYTES if gpu else HOST_PROCESS_BYTES,
    )


def gpu_pool_bytes(
    used: Footprint, card_bytes: int, utilization: float = Settings.gpu_memory_utilization
) -> int:
    """What a rank that may fill this share of a card has left for its pool; negative if it is short."""
    return int(card_bytes * utilization) - used.total


def host_pool_bytes(used: Footprint, available: int, sharers: int) -> int:
    """What a CPU rank has for its pool, given the bytes `available` after its weights have loaded."""
    return int(available * (1 - HOST_HEADROOM)) // sharers - used.activations - used.staging


def check_host_memory(
    workers: Sequence[Sequence[ShardSize]], kv_tokens: int | None, tier_bytes: int = 0
) -> None:
    """Refuses CPU workers that cannot possibly fit this machine. Each worker is a list of its ranks."""
    shards = [shard for worker in workers for shard in worker]
    tokens = kv_tokens or min(LEAST_KV_TOKENS, shards[0].spec.max_positions)
    weights = sum(shard.weight_bytes for shard in shards)
    pages = math.ceil(tokens / PAGE_SIZE)
    kv = sum(PoolPlan(shard.cache, PAGE_SIZE, 1, 1).bytes_of(pages) for shard in shards)
    processes = len(shards) * HOST_PROCESS_BYTES
    available = host_memory.available_host_bytes()
    if weights + kv + processes <= available:
        check_host_tier(tier_bytes, len(workers), available - weights - kv - processes)
        return
    remedies = {
        "a lower --kv-tokens": kv_tokens is not None and weights + processes < available,
        "fewer workers (--colocated 1 loads the weights once)": len(workers) > 1,
        "--dtype bfloat16": shards[0].item_bytes > 2,
        "--quantization int8": not shards[0].spec.quantization,
        "a smaller model": True,
    }
    raise SetupError(
        f"not enough memory: {len(workers)} worker(s) need {size_text(weights + kv + processes)} "
        f"({size_text(weights)} of weights, {size_text(kv)} for {tokens:,} KV tokens each, "
        f"{size_text(processes)} for their processes) and {size_text(available)} is available. "
        f"Try {', or '.join(remedy for remedy, helps in remedies.items() if helps)}"
    )


def check_host_tier(tier_bytes: int, workers: int, available: int) -> None:
    if workers * tier_bytes > available:
        raise SetupError(
            f"not enough memory: --kv-host-gib asks {size_text(tier_bytes)} for each of {workers} worker(s), "
            f"and {size_text(available)} is left. Lower it, or use --kv-disk"
        )


def size_text(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if abs(size) >= GIB else f"{size / MIB:,.0f} MiB"
