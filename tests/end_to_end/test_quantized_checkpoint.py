"""A quantised checkpoint on real workers."""

import pytest

from cluster.errors import SetupError
from tests.end_to_end.cases import tiny_cases
from tests.support.bare import Bare
from tests.support.live import concurrently, eventually, greedy, tokens_of
from tests.support.quantized_checkpoints import quantized_checkpoint


def test_a_gptq_checkpoint_is_served_but_never_beside_other_weights(tiny_cluster, tiny_model, tmp_path):
    folder, dequantized = quantized_checkpoint(tiny_model, tmp_path, "gptq")
    with pytest.raises(SetupError, match="cannot join"):
        tiny_cluster.add_worker("prefill", model=str(folder))

    for worker in tiny_cluster.worker_ids():
        tiny_cluster.remove_worker(worker)
    quantized = [tiny_cluster.add_worker(role, model=str(folder)) for role in ("prefill", "decode")]
    eventually(lambda: tiny_cluster.healthy() and tiny_cluster.worker_ids() == set(quantized))
    moved = tiny_cluster.rise("baton_kv_transfer_bytes_total")
    tiny_cluster.assert_matches(tiny_cases(dequantized, count=4, longest=100), tiny_cluster.over_grpc)
    assert moved(awaiting=1) > 0

    for worker in quantized:
        tiny_cluster.remove_worker(worker)
    eventually(lambda: not tiny_cluster.workers())
    tiny_cluster.reshape(prefill=[1, 1], decode=[2, 2])


def test_kv_is_handed_off_in_the_dtype_that_quantising_chooses(tiny_model):
    """On a processor without bfloat16, `auto` depends on whether the model is quantised."""
    with Bare(tiny_model, dtype="auto", quantization="int8", disaggregate="always", kv_tokens=1024) as bare:
        moved = bare.rise("baton_kv_transfer_bytes_total")
        assert len(bare.grpc.Complete(greedy(list(range(100)), 8)).token_ids) == 8
        assert moved(awaiting=1) > 0


def test_int8_with_fp8_kv_answers_alike_from_the_cache_after_preemption_and_after_a_death(tiny_model):
    shape = {"decode_tp": 2, "disaggregate": "always", "kv_tokens": 1024}
    with Bare(tiny_model, quantization="int8", kv_cache_dtype="fp8", **shape) as bare:
        prompts = [[number] * 40 for number in (1, 2, 3)]
        alone = [bare.over_grpc(prompt, 500) for prompt in prompts]

        cached = bare.rise("baton_cached_tokens_total")
        assert bare.over_grpc(prompts[-1], 50) == alone[-1][:50]
        assert cached(awaiting=1) > 0

        # A worker expects a stop token to come, so it admits more than fits.
        never = [min(set(range(259)).difference(*alone))]
        preempted = bare.rise("baton_preemptions_total")
        assert concurrently(lambda ids: bare.over_grpc(ids, 500, stop_token_ids=never), prompts) == alone
        assert preempted(awaiting=1) > 0

        migrated = bare.rise("baton_request_migrations_total")
        stream, begun, worker = bare.begin_decoding(greedy(prompts[0], 500))
        bare.ranks_of(worker)[0].kill()
        assert begun + tokens_of(stream) == alone[0]
        assert migrated(awaiting=1) > 0
