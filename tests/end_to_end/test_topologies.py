"""Other shapes of cluster, and other architectures, against transformers."""

import pytest

from tests.end_to_end.cases import tiny_cases
from tests.support.bare import Bare
from tests.support.checkpoints import tiny_checkpoint
from tests.support.live import concurrently, fresh_salt, greedy

KV_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(scope="module")
def shaped():
    """Gives one cluster of the real model workers of the TPs that a test asks for."""
    with Bare(prefill=2, decode=2, disaggregate="always", kv_tokens=8192) as cluster:

        def shape(**tps):
            cluster.reshape(**tps)
            return cluster

        yield shape


def test_two_prefill_and_two_decode_workers(shaped, real_cases):
    cluster = shaped(prefill=[1, 1], decode=[1, 1])
    migrations = cluster.rise("baton_request_migrations_total")
    cluster.assert_matches(real_cases)
    assert [worker["role"] for worker in cluster.workers()] == ["prefill", "prefill", "decode", "decode"]
    assert migrations() == 0


def test_the_prompt_is_computed_once_and_its_kv_counted_once(shaped):
    cluster = shaped(prefill=[1], decode=[1])
    computed = [cluster.rise("baton_prefill_tokens_total", role=role) for role in ("prefill", "decode")]
    moved = cluster.rise("baton_kv_transfer_bytes_total")
    response = cluster.grpc.Complete(greedy(list(range(100, 400)), 4, fresh_salt()))
    kv_bytes = 300 * KV_BYTES_PER_TOKEN
    assert [moved(awaiting=kv_bytes), computed[0](awaiting=300), computed[1]()] == [kv_bytes, 300, 0]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (300, 4)
    timings = response.timings
    assert min(timings.queue_seconds, timings.prefill_seconds, timings.decode_seconds) > 0


@pytest.mark.parametrize(
    ("prefill_tp", "decode_tp"),
    [pytest.param(1, 2, marks=pytest.mark.long), (2, 2), pytest.param(2, 1, marks=pytest.mark.long)],
)
def test_tensor_parallel_workers(shaped, real_cases, prefill_tp, decode_tp):
    cluster = shaped(prefill=[prefill_tp], decode=[decode_tp])
    recomputed = cluster.rise("baton_prefill_tokens_total", role="decode")
    salt = fresh_salt()

    def cached_tokens_of(case):
        response = cluster.grpc.Complete(greedy(case[0], len(case[1]), salt))
        assert list(response.token_ids) == case[1]
        return response.usage.cached_tokens

    assert not any(concurrently(cached_tokens_of, real_cases))
    # The prefix cache gives only whole pages, and never a prompt's last token.
    repeated = [case for case in real_cases if len(case[0]) in (16, 17, 33, 256, 257)]
    assert concurrently(cached_tokens_of, repeated) == [0, 16, 32, 240, 256]
    cluster.assert_clean()
    assert [(w["tp"], len(w["pids"])) for w in cluster.workers()] == [(prefill_tp,) * 2, (decode_tp,) * 2]
    assert recomputed() == 0


@pytest.mark.parametrize(
    ("architecture", "config", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE, "max_shard_size": "100KB"}, {}),
        ("mistral", {"sliding_window": 24}, {"max_step_tokens": 40}),
        ("qwen2", {"tie_word_embeddings": True}, {"max_batch_size": 3}),
        ("qwen3", {}, {"prefix_cache": False}),
    ],
)
def test_each_architecture(tmp_path, architecture, config, settings):
    folder = tiny_checkpoint(tmp_path, architecture, **config)
    with Bare(folder, disaggregate="always", **settings) as cluster:
        cluster.assert_matches(tiny_cases(folder))
        assert cluster.metric("baton_kv_transfer_bytes_total") > 0
        assert (cluster.metric("baton_cached_tokens_total") > 0) == cluster.settings.prefix_cache


def test_colocated_workers_move_no_kv(tiny_model):
    with Bare(tiny_model, colocated=2) as cluster:
        cluster.assert_matches(tiny_cases(tiny_model))
        assert [worker["role"] for worker in cluster.workers()] == ["colocated"] * 2
        assert cluster.metric("baton_kv_transfer_bytes_total") == 0
