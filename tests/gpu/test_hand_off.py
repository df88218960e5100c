"""A real prefill worker and a real decode worker, with the test in the router's place."""

import pytest
import torch

from cluster.config.settings import Settings
from tests.gpu.checkpoint import SHAPE, save_checkpoint
from tests.gpu.devices import devices_for, expect_nccl
from tests.gpu.real_workers import NEAR_TIE, SETTINGS, connected_workers
from workers.models.loader import size_worker

pytestmark = pytest.mark.gpu

PROMPT_LENGTHS = [2, 15, 16, 17, 100, 300]
NEW_TOKENS = 12


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return folder, save_checkpoint(folder)


@pytest.fixture(scope="module", params=[1, 2], ids=["tp1", "tp2"])
def tp(request):
    return request.param


@pytest.fixture(scope="module")
def router(checkpoint, tp):
    """At TP 1 the KV goes through host memory, so that this path is checked too."""
    settings = Settings(model=str(checkpoint[0]), tp=tp, kv_transfer="auto" if tp > 1 else "host", **SETTINGS)
    with connected_workers(settings, ["prefill", "decode"], nccl=tp > 1) as router:
        yield router


@pytest.fixture(scope="module")
def answered(router):
    generator = torch.Generator().manual_seed(0)
    for length in PROMPT_LENGTHS:
        prompt = torch.randint(SHAPE.vocab, (length,), generator=generator).tolist()
        router.submit(*router.prefill, *router.decode, prompt, NEW_TOKENS)
    router.finish()
    return router


def test_every_rank_starts_and_connects(router, tp, record_property):
    values = {"devices": " ".join(devices_for(2 * tp)), "kernels": router.decode[0].profile.kernels}
    transports = router.transports()
    record_property(
        "workers", values | (expect_nccl(*transports) if tp > 1 else {"transport": transports[0]})
    )
    assert len(transports) == tp


def test_greedy_tokens_match_transformers(checkpoint, answered, record_property):
    gap = answered.gap_to_best_logit(checkpoint[1], range(len(PROMPT_LENGTHS)))
    values = {"tokens": len(PROMPT_LENGTHS) * NEW_TOKENS, "gap_to_best_logit": gap}
    record_property("greedy tokens against transformers", values)
    assert gap <= NEAR_TIE


def test_the_decode_worker_receives_all_the_kv_and_recomputes_none(answered, record_property):
    counters = answered.decode[0].load().counters
    received, recomputed = int(counters["kv_transfer_bytes"]), int(counters["prefill_tokens"])
    record_property("KV", {"bytes_received": received, "tokens_recomputed": recomputed})
    assert received == sum(PROMPT_LENGTHS) * size_worker(SHAPE.spec, 1, "float32")[0].cache.bytes_per_token
    assert recomputed == 0
