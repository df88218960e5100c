"""A prefill and a decode worker of each TP, as real processes."""

import pytest

from tests.end_to_end.cases import tiny_cases
from tests.support.bare import Bare

KV_BYTES_PER_HEAD_AND_TOKEN = 2 * 2 * 16 * 4
STORED_HEADS = {1: 2, 2: 2, 4: 4}  # Four ranks hold each of the two KV heads twice.
# Each pair shares a worker with the pair before it, so that only one worker has to start.
PAIRS = [(1, 1), (1, 2), (1, 4), (2, 4), (2, 1), (2, 2), (4, 2), (4, 4), (4, 1)]


@pytest.fixture(scope="module")
def cluster(tiny_model):
    with Bare(
        tiny_model, max_step_tokens=64, kv_tokens=4096, disaggregate="always", prefix_cache=False
    ) as bare:
        yield bare


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), PAIRS)
def test_every_pair_gives_the_reference_tokens(cluster, tiny_model, prefill_tp, decode_tp):
    cases = tiny_cases(tiny_model, count=6, longest=150)
    cluster.reshape(prefill=[prefill_tp], decode=[decode_tp])
    assert [worker["tp"] for worker in cluster.workers()] == [prefill_tp, decode_tp]
    moved = cluster.rise("baton_kv_transfer_bytes_total")
    recomputed = cluster.rise("baton_prefill_tokens_total", role="decode")
    migrations = cluster.rise("baton_request_migrations_total")

    cluster.assert_matches(cases, cluster.over_grpc)
    handed_over = sum(len(ids) for ids, expected in cases if len(expected) > 1)
    kv_bytes = handed_over * STORED_HEADS[decode_tp] * KV_BYTES_PER_HEAD_AND_TOKEN
    assert moved(awaiting=kv_bytes) == kv_bytes
    assert recomputed() == migrations() == 0
