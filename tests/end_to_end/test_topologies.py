"""Other shapes of cluster, and other architectures, against transformers."""

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.end_to_end.conftest import tiny_cases
from tests.end_to_end.live import Live

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def test_two_prefill_and_two_decode_workers(real_cases):
    with Live("--dtype", "float32", "--prefill", 2, "--decode", 2) as cluster:
        cluster.assert_matches(real_cases)
        assert [worker["role"] for worker in cluster.workers()] == ["prefill", "prefill", "decode", "decode"]
        assert cluster.metric("baton_request_migrations_total") == 0


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(2, 2), (1, 2), (2, 1)])
def test_tensor_parallel_workers(real_cases, prefill_tp, decode_tp):
    with Live("--dtype", "float32", "--prefill-tp", prefill_tp, "--decode-tp", decode_tp) as cluster:
        cluster.assert_matches(real_cases, cluster.over_grpc)
        assert [(w["tp"], len(w["pids"])) for w in cluster.workers()] == [(prefill_tp,) * 2, (decode_tp,) * 2]
        assert cluster.metric("baton_prefill_tokens_total", role="decode") == 0


@pytest.mark.parametrize(
    ("architecture", "config", "flags"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE, "max_shard_size": "100KB"}, []),
        ("mistral", {"sliding_window": 24}, ["--max-step-tokens", 40]),
        ("qwen2", {"tie_word_embeddings": True}, ["--max-batch-size", 3]),
        ("qwen3", {}, []),
    ],
)
def test_each_architecture(tmp_path, architecture, config, flags):
    folder = tiny_checkpoint(tmp_path, architecture, **config)
    with Live(folder, "--dtype", "float32", *flags) as cluster:
        cluster.assert_matches(tiny_cases(folder))
        assert cluster.metric("baton_kv_transfer_bytes_total") > 0


def test_colocated_workers_move_no_kv(tiny_model):
    with Live(tiny_model, "--dtype", "float32", "--colocated", 2) as cluster:
        cluster.assert_matches(tiny_cases(tiny_model))
        assert [worker["role"] for worker in cluster.workers()] == ["colocated"] * 2
        assert cluster.metric("baton_kv_transfer_bytes_total") == 0
