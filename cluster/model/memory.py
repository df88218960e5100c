"""The one account of a rank's memory, shared by the runner, `baton fit` and the check before start-up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil

from cluster.config.settings import PAGE_SIZE, Role, Settings
from cluster.errors import SetupError
from cluster.model.sharding import Shard, shards_of
from cluster.model.spec import ModelSpec

MIB, GIB = 1 << 20, 1 << 30
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
LEAST_KV_TOKENS = 1024  # A smaller pool serves nobody, unless it was asked for.
MAX_NCCL_CHANNELS = 8

# Estimates of what cannot be worked out from a shape.
CUDA_CONTEXT_BYTES = 640 * MIB  # the context, loaded kernels and cuBLAS
TP_GROUP_BYTES = 384 * MIB
CHANNEL_BYTES = 100 * MIB
GRAPH_BYTES_PER_LAYER = 96 << 10
CAPTURE_WORKSPACE_BYTES = 32 * MIB  # cuBLAS takes one for each stream
HOST_PROCESS_BYTES = 300 * MIB  # Python with torch loaded
GPU_HEADROOM = 0.01  # of the card, for fragmentation and kernels loaded late
HOST_HEADROOM = 0.2  # of what is available, for the machine's other programs

SAMPLER_ROWS = 32  # The sampler works on this many rows of logits at a time,
SAMPLER_BYTES_PER_LOGIT = 48  # and needs this much for each logit when it has to sort.
SCORE_BYTES_PER_LOGIT = 24  # Scoring and steering take as many rows, before or after it.


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The settings that decide how much memory a rank needs beside its weights."""

    max_model_len: int
    max_batch_size: int
    max_step_tokens: int
    staging_tokens: int
    channel_count: int


def limits_of(settings: Settings, role: str, spec: ModelSpec, *, gpu: bool) -> Limits:
    sequences, tokens = settings.step_size(on_gpu=gpu)
    staging_tokens = links = 0
    if role != "colocated":
        peer: Role = "decode" if role == "prefill" else "prefill"
        staging_tokens = 2 * tokens  # One chunk travels while the next is copied.
        channels_per_peer = math.ceil(settings.tp_of(peer) / settings.tp_of(role))
        # One peer more than the pool has, for a replacement that links before the old link is found dead.
        links = min(MAX_NCCL_CHANNELS, channels_per_peer * (settings.pools[peer] + 1))
    return Limits(
        max_model_len=settings.context_limit(spec.max_positions),
        max_batch_size=sequences,
        max_step_tokens=tokens,
        staging_tokens=staging_tokens,
        channel_count=links,
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Footprint:
    """The bytes of one rank that are not the KV pool."""

    weights: int
    activations: int
    graphs: int
    links: int
    staging: int
    runtime: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


def weight_bytes(spec: ModelSpec, shard: Shard, item_bytes: int) -> int:
    hidden, mlp = spec.hidden_size, len(shard.mlp)
    queries = len(shard.heads) * spec.head_dim
    qkv = queries + 2 * len(shard.kv_heads) * spec.head_dim
    layer = hidden * (qkv + queries + 3 * mlp + 2)
    layer += spec.qkv_bias * qkv + spec.mlp_bias * 2 * mlp + spec.head_norm * 2 * spec.head_dim
    if shard.rank == 0:  # It alone adds the biases that precede an all-reduce.
        layer += (spec.output_bias + spec.mlp_bias) * hidden
    tables = (1 if spec.tied else 2) * len(shard.vocab) * hidden
    return (spec.layers * layer + tables + hidden) * item_bytes


def kv_bytes_per_token(spec: ModelSpec, kv_heads: int, item_bytes: int) -> int:
    return spec.layers * 2 * kv_heads * spec.head_dim * item_bytes


def graph_buckets(max_batch_size: int) -> list[int]:
    """The batch sizes that get a decode graph, ascending."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_batch_size, 64)]
    return [size for size in sizes if size < max_batch_size] + [max_batch_size]


def footprint(spec: ModelSpec, shard: Shard, item_bytes: int, limits: Limits, *, gpu: bool) -> Footprint:
    """Weights and staging are exact; the rest are estimates, which a runner on a GPU mostly measures."""
    batch = limits.max_batch_size
    attention_width = (3 * len(shard.heads) + 2 * len(shard.kv_heads)) * spec.head_dim
    activation_bytes = item_bytes if gpu else ITEM_BYTES["float32"]  # as a CPU's fused layers keep them
    per_token = (4 * spec.hidden_size + attention_width + 3 * len(shard.mlp)) * activation_bytes
    logit_bytes = item_bytes * (1 if shard.size == 1 else 3)
    sampling = min(batch, SAMPLER_ROWS) * SAMPLER_BYTES_PER_LOGIT
    scoring = SAMPLER_ROWS * (logit_bytes + SCORE_BYTES_PER_LOGIT)  # Prompt rows need logits of their own.
    per_logit = batch * logit_bytes + max(sampling, scoring)
    rope_table = limits.max_model_len * spec.head_dim * 4
    page_tables = 2 * batch * math.ceil(limits.max_model_len / PAGE_SIZE) * 4  # as uploaded, and as read
    graphs = batch * per_token + page_tables + len(graph_buckets(batch)) * spec.layers * GRAPH_BYTES_PER_LAYER
    return Footprint(
        weights=weight_bytes(spec, shard, item_bytes),
        activations=max(limits.max_step_tokens, batch) * per_token + per_logit * spec.vocab_size + rope_table,
        graphs=graphs + CAPTURE_WORKSPACE_BYTES if gpu else 0,
        links=limits.channel_count * CHANNEL_BYTES if gpu else 0,
        staging=limits.staging_tokens * kv_bytes_per_token(spec, len(shard.kv_heads), item_bytes),
        runtime=CUDA_CONTEXT_BYTES + (shard.size > 1) * TP_GROUP_BYTES if gpu else HOST_PROCESS_BYTES,
    )


def gpu_pool_bytes(used: Footprint, card_bytes: int) -> int:
    """What a rank that may fill `card_bytes` has left for its pool; negative if it is short."""
    return int(card_bytes * (1 - GPU_HEADROOM)) - used.total


def host_pool_bytes(used: Footprint, available: int, sharers: int) -> int:
    """The same on a CPU, from what is `available` once this rank's weights are in memory."""
    return int(available * (1 - HOST_HEADROOM)) // sharers - used.activations - used.staging


def check_host_memory(spec: ModelSpec, dtype: str, worker_tps: Sequence[int], kv_tokens: int | None) -> None:
    """Refuses CPU workers, one for each entry of `worker_tps`, that cannot possibly fit this machine."""
    item_bytes = ITEM_BYTES.get(dtype, min(ITEM_BYTES.values()))
    shards = [shard for tp in worker_tps for shard in shards_of(spec, tp)]
    tokens = kv_tokens or min(LEAST_KV_TOKENS, spec.max_positions)
    weights = sum(weight_bytes(spec, shard, item_bytes) for shard in shards)
    kv = tokens * sum(kv_bytes_per_token(spec, len(shard.kv_heads), item_bytes) for shard in shards)
    processes = len(shards) * HOST_PROCESS_BYTES
    available = available_host_bytes()
    if weights + kv + processes <= available:
        return
    remedies = {
        "a lower --kv-tokens": kv_tokens is not None and weights + processes < available,
        "fewer workers (--colocated 1 loads the weights once)": len(worker_tps) > 1,
        "--dtype bfloat16": item_bytes > 2,
        "a smaller model": True,
    }
    raise SetupError(
        f"not enough memory: {len(worker_tps)} worker(s) need {size_text(weights + kv + processes)} "
        f"({size_text(weights)} of weights, {size_text(kv)} for {tokens:,} KV tokens each, "
        f"{size_text(processes)} for their processes) and {size_text(available)} is available. "
        f"Try {', or '.join(remedy for remedy, helps in remedies.items() if helps)}"
    )


def available_host_bytes(root: Path = Path("/")) -> int:
    """What this process could still take, within the limits of its container."""
    return min([psutil.virtual_memory().available, *_cgroup_room(root)])


def size_text(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if abs(size) >= GIB else f"{size / MIB:,.0f} MiB"


def _cgroup_room(root: Path) -> Iterator[int]:
    """The room under each memory limit from this process's control group upwards, in version 1 or 2."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, limit, usage, prefix = "sys/fs/cgroup", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, prefix = "sys/fs/cgroup/memory", "total_"
            limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (root / mount / level for level in (own, *own.parents)):
            try:
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                stat = dict(entry.split() for entry in (group / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # Hidden from the container, or "max".
                continue
            # Cached files, the checkpoint among them, count as used but give way.
            yield max(
                0, room + sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            )
