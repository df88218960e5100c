"""Which slice of a model each tensor-parallel rank holds, and how KV crosses between two such splits."""

import math
from collections.abc import Sequence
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
    """Rank `source` of one worker sends these global heads to rank `target` of another."""

    source: int
    target: int
    heads: tuple[range, ...]  # for each group of the cache; some may be empty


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

    kv_heads, heads = kv_heads_of(spec.kv_heads, rank, size), heads_of(spec.heads, spec.kv_heads, rank, size)
    mlp = inner_part(spec, spec.mlp_size, rank, size)
    return Shard(rank, size, kv_heads, heads, mlp, range(spec.vocab_size)[rank * width : (rank + 1) * width])


def kv_heads_of(kv_heads: int, rank: int, size: int) -> range:
    """With more ranks than heads, several ranks hold the same one."""
    if size <= kv_heads:
        return _part(range(kv_heads), rank, size)
    head = next(head for head in range(kv_heads) if rank in _part(range(size), head, kv_heads))
    return range(head, head + 1)


def heads_of(heads: int, kv_heads: int, rank: int, size: int) -> range:
    """The query heads of a rank's KV heads. Ranks that hold the same KV head divide its queries."""
    group, own = heads // kv_heads, kv_heads_of(kv_heads, rank, size)
    queries = range(own.start * group, own.stop * group)
    if size <= kv_heads:
        return queries
    replicas = _part(range(size), own.start, kv_heads)
    return _part(queries, replicas.index(rank), len(replicas))


def inner_part(spec: ModelSpec, width: int, rank: int, size: int) -> range:
    """Ranks get whole units of an MLP's width, which are whole groups of a quantised weight if possible."""
    groups = math.lcm(MLP_ALIGNMENT, spec.quantization.alignment if spec.quantization else 1)
    if width < size:
        raise SetupError(f"one of the model's layers is too narrow for {size} ranks: lower --tp")
    unit = math.gcd(width, next(unit for unit in (groups, MLP_ALIGNMENT, 1) if width >= size * unit))
    units = _part(range(width // unit), rank, size)
    return range(units.start * unit, units.stop * unit)


def shards_of(spec: ModelSpec, size: int) -> list[Shard]:
    return [shard_of(spec, rank, size) for rank in range(max(size, 1))]


def vocab_width(spec: ModelSpec, size: int) -> int:
    """Every rank but the last holds this many tokens, so gathered logits need only their tail cut off."""
    return -(-spec.vocab_size // size)


def kv_routes(groups: Sequence[int], source_tp: int, target_tp: int) -> list[Route]:
    """Routes that bring each target rank its heads once. Ranks that hold the same head share the sending.

    `groups` has the number of heads in each group of the cache.
    """
    carried: dict[tuple[int, int], list[range]] = {}
    for group, count in enumerate(groups):
        sources = [kv_heads_of(count, rank, source_tp) for rank in range(source_tp)]
        times_sent = [0] * count
        for target in range(target_tp):
            for head in kv_heads_of(count, target, target_tp):
                holders = [rank for rank, heads in enumerate(sources) if head in heads]
                source = holders[times_sent[head] % len(holders)]
                times_sent[head] += 1
                heads = carried.setdefault((source, target), [range(0)] * len(groups))
                heads[group] = range(heads[group].start if heads[group] else head, head + 1)
    return [Route(source, target, tuple(heads)) for (source, target), heads in carried.items()]


def _part(whole: range, index: int, count: int) -> range:
    """Splits `whole` evenly. The first part is never a larger one, because rank 0 also plans and samples."""
    return whole[index * len(whole) // count : (index + 1) * len(whole) // count]
