from collections import Counter
from itertools import product

import pytest

from cluster.errors import SetupError
from cluster.model.sharding import Route, kv_heads_of, kv_routes, shard_of, shards_of, vocab_width
from cluster.model.spec import spec_from_config

HEAD_COUNTS = [(4, 2), (9, 3), (15, 5), (28, 4), (64, 8), (8, 1), (6, 6)]


def spec_with(heads, kv_heads, **config):
    heads = {
        "hidden_size": 8 * heads,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 8,
    }
    return spec_from_config({"model_type": "llama", "vocab_size": 32_003} | heads | config)


@pytest.mark.parametrize(("heads", "kv_heads"), HEAD_COUNTS)
def test_shards_cover_the_model_once(heads, kv_heads):
    spec, group = spec_with(heads, kv_heads), heads // kv_heads
    for size in range(1, min(heads, 16) + 1):
        shards = shards_of(spec, size)
        for part, total in (("heads", heads), ("mlp", spec.mlp_size), ("vocab", spec.vocab_size)):
            assert [index for shard in shards for index in getattr(shard, part)] == list(range(total))
        for shard in shards:
            assert shard.heads and shard.mlp and shard.vocab
            assert {head // group for head in shard.heads} == set(shard.kv_heads)
            assert len(shard.heads) % len(shard.kv_heads) == 0
            assert len(shard.mlp) % 16 == 0
            assert shard.vocab.start == shard.rank * vocab_width(spec, size)


def test_uneven_and_replicated_heads():
    spec = spec_with(9, 3)
    assert [shard.kv_heads for shard in shards_of(spec, 2)] == [range(1), range(1, 3)]
    assert [(shard.kv_heads[0], len(shard.heads)) for shard in shards_of(spec, 4)] == [
        (0, 3),
        (1, 3),
        (2, 1),
        (2, 2),
    ]


@pytest.mark.parametrize(
    ("size", "config", "message"),
    [(5, {}, "4 attention heads over 5"), (0, {}, "at least 1"), (4, {"vocab_size": 5}, "vocabulary")],
)
def test_an_impossible_split_is_refused(size, config, message):
    with pytest.raises(SetupError, match=message):
        shard_of(spec_with(4, 2, **config), 0, size)


@pytest.mark.parametrize(("heads", "kv_heads"), HEAD_COUNTS)
def test_routes_bring_each_target_its_heads_once(heads, kv_heads):
    spec = spec_with(heads, kv_heads)
    for source_tp, target_tp in product(range(1, min(heads, 8) + 1), repeat=2):
        groups = [kv_heads, 1, 16]  # beside a latent and some recurrent heads
        routes = kv_routes(groups, source_tp, target_tp)
        assert max(Counter((route.source, route.target) for route in routes).values()) == 1
        for group, count in enumerate(groups):
            assert all(set(r.heads[group]) <= set(kv_heads_of(count, r.source, source_tp)) for r in routes)
            for target in range(target_tp):
                received = [head for route in routes if route.target == target for head in route.heads[group]]
                assert sorted(received) == list(kv_heads_of(count, target, target_tp))
        assert [shard.kv_heads for shard in shards_of(spec, source_tp)] == [
            kv_heads_of(kv_heads, rank, source_tp) for rank in range(source_tp)
        ]


def test_replicas_share_the_sending():
    assert kv_routes([2], 4, 4) == [
        Route(rank, rank, (range(rank // 2, rank // 2 + 1),)) for rank in range(4)
    ]
