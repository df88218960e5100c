"""Which slice of a model each tensor-parallel rank holds, and how KV crosses between two such splits."""

import math
from dataclasses import dataclass

from cluster.errors import SetupError
from cluster.model.spec import ModelSpec

MLP_ALIGNMENT = 16  # Tensor cores need aligned rows.


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's part of a model. Its ranges use the whole model's numbering, and ranks may be unequal."""

    rank: int
    size: int
    kv_heads: range
    heads: range
    mlp: range
    vocab: range


@dataclass(frozen=True, slots=True)
class Route:
    """Rank `source` of one worker sends these global KV heads to rank `target` of another."""

    source: int
    target: int
    heads: range


def shard_of(spec: ModelSpec, rank: int, size: int) -> Shard:
    if size < 1:
        raise SetupError(f"tensor parallelism must be at least 1, not {size}")
    if size > spec.heads:
        raise SetupError(f"cannot split {spec.heads} attention heads over {size} ranks: lower --tp")
    width = vocab_width(spec, size)
    if size > spec.mlp_size or width * (size - 1) >= spec.vocab_size:
        raise SetupError(f"the model's MLP or vocabulary is too small for {size} ranks: lower --tp")
    if not 0 <= rank < size:
        raise ValueError(f"no rank {rank} among {size}")

    group = spec.heads // spec.kv_heads
    if size <= spec.kv_heads:
        kv_heads = _part(range(spec.kv_heads), rank, size)
        heads = range(kv_heads.start * group, kv_heads.stop * group)
    else:
        replica_sets = [_part(range(size), head, spec.kv_heads) for head in range(spec.kv_heads)]
        head, replicas = next((head, ranks) for head, ranks in enumerate(replica_sets) if rank in ranks)
        kv_heads = range(head, head + 1)
        heads = _part(range(head * group, (head + 1) * group), replicas.index(rank), len(replicas))

    unit = _mlp_unit(spec, size)
    units = _part(range(spec.mlp_size // unit), rank, size)
    mlp = range(units.start * unit, units.stop * unit)
    return Shard(rank, size, kv_heads, heads, mlp, range(spec.vocab_size)[rank * width : (rank + 1) * width])


def shards_of(spec: ModelSpec, size: int) -> list[Shard]:
    return [shard_of(spec, rank, size) for rank in range(max(size, 1))]


def vocab_width(spec: ModelSpec, size: int) -> int:
    """Every rank but the last holds this many tokens, so gathered logits need only their tail cut off."""
    return -(-spec.vocab_size // size)


def kv_routes(spec: ModelSpec, source_tp: int, target_tp: int) -> list[Route]:
    """Routes that bring each target rank its heads once. Ranks that hold the same head share the sending."""
    sources = shards_of(spec, source_tp)
    times_sent = [0] * spec.kv_heads
    routes = []
    for target in shards_of(spec, target_tp):
        heads_from: dict[int, list[int]] = {}
        for head in target.kv_heads:
            holders = [source.rank for source in sources if head in source.kv_heads]
            heads_from.setdefault(holders[times_sent[head] % len(holders)], []).append(head)
            times_sent[head] += 1
        routes += [Route(rank, target.rank, range(h[0], h[-1] + 1)) for rank, h in heads_from.items()]
    return routes


def _mlp_unit(spec: ModelSpec, size: int) -> int:
    """Ranks get whole units of the MLP's width, which are whole groups of a quantised weight if possible."""
    groups = math.lcm(MLP_ALIGNMENT, spec.quantization.alignment if spec.quantization else 1)
    unit = next(unit for unit in (groups, MLP_ALIGNMENT, 1) if spec.mlp_size >= size * unit)
    return math.gcd(spec.mlp_size, unit)


def _part(whole: range, index: int, count: int) -> range:
    """Splits `whole` evenly. The first part is never a larger one, because rank 0 also plans and samples."""
    return whole[index * len(whole) // count : (index + 1) * len(whole) // count]
