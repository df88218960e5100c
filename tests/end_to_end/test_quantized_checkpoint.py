"""A quantised checkpoint on real workers."""

import pytest

from cluster.errors import SetupError
from tests.end_to_end.cases import tiny_cases
from tests.support.bare import Bare
from tests.support.live import eventually, greedy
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
