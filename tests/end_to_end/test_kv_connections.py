"""What workers agree on before they take requests, and what a transfer then costs."""

import pytest

from cluster.errors import SetupError
from tests.support.bare import Bare
from tests.support.live import fresh_salt, greedy

KV_VALUES_PER_TOKEN = 2 * 2 * 2 * 16


@pytest.fixture(scope="module")
def cluster(tiny_model):
    with Bare(tiny_model, dtype="bfloat16", disaggregate="always", kv_tokens=1024) as bare:
        yield bare


def channels(cluster):
    return {
        worker["id"]: sorted(
            (each["peer"], each["transport"], each["fallback"]) for each in worker["kv_channels"]
        )
        for worker in cluster.workers()
    }


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_is_connected_to_its_peers_by_the_time_it_is_ready(cluster, role):
    (peer,) = [worker["id"] for worker in cluster.workers() if worker["role"] != role]
    newcomer = cluster.add_worker(role)
    assert channels(cluster)[newcomer] == [(peer, "host", "")]
    assert [cluster.metric("baton_kv_channels", role=role, transport=t) for t in ("host", "nccl")] == [2, 0]
    cluster.remove_worker(newcomer)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_cache_dtype": "fp8"}, "its kv_cache is 2 layers of float8_e4m3fn"),
        ({"quantization": "int8"}, "its quantization is .*int8.*, but .* has none"),
        ({"kv_transfer": "nccl"}, "--kv-transfer nccl needs GPUs"),
    ],
)
def test_a_worker_that_could_not_exchange_kv_does_not_join(cluster, settings, cause):
    before = channels(cluster).keys()
    with pytest.raises(SetupError, match=cause):
        cluster.add_worker("decode", **settings)
    assert channels(cluster).keys() == before


def test_fp8_kv_halves_the_bytes_transferred(cluster, tiny_model):
    def assert_moves(bare, value_bytes):
        moved, expected = bare.rise("baton_kv_transfer_bytes_total"), 100 * KV_VALUES_PER_TOKEN * value_bytes
        tokens = list(bare.grpc.Complete(greedy(list(range(100)), 8, fresh_salt())).token_ids)
        assert moved(awaiting=expected) == expected
        assert bare.metric("baton_prefill_tokens_total", role="decode") == 0
        return tokens

    assert_moves(cluster, 2)
    with Bare(tiny_model, kv_cache_dtype="fp8", disaggregate="always", decode_tp=2, kv_tokens=1024) as fp8:
        handed_off = assert_moves(fp8, 1)
    with Bare(tiny_model, kv_cache_dtype="fp8", colocated=1, kv_tokens=1024) as alone:
        assert list(alone.grpc.Complete(greedy(list(range(100)), 8)).token_ids) == handed_off
