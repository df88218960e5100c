"""The cache tiers on two flexible workers, with the test in the router's place."""

import time

import pytest
import torch

from cluster.config.settings import FLEXIBLE, Settings
from tests.gpu.checkpoint import SHAPE, save_checkpoint
from tests.gpu.real_workers import NEAR_TIE, SETTINGS, connected_workers

pytestmark = pytest.mark.gpu

PROMPT_TOKENS, SAVING_LIMIT_S = 300, 10


def ask(router, prompt):
    router.submit(*router.prefill, *router.decode, prompt, 8)
    router.finish()
    deadline = time.monotonic() + SAVING_LIMIT_S
    while any(worker.load().open_transfers for worker in (*router.prefill, *router.decode)):
        assert time.monotonic() < deadline, "pages are still on their way to a tier"
        time.sleep(0.01)


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_an_evicted_prefix_comes_back_and_gives_the_same_tokens(tmp_path, tier, record_property):
    model, generator = save_checkpoint(tmp_path), torch.Generator().manual_seed(0)
    prompts = torch.randint(SHAPE.vocab, (3, PROMPT_TOKENS), generator=generator).tolist()
    tiers = {"kv_host_gib": 0.1} if tier == "host" else {"kv_disk": str(tmp_path / "kv")}
    settings = Settings(model=str(tmp_path), workers=2, **SETTINGS | tiers | {"kv_tokens": 512})
    with connected_workers(settings, [FLEXIBLE] * 2, nccl=True) as router:
        for prompt in (*prompts, prompts[0]):
            ask(router, prompt)
        loaded = int(router.prefill[0].load().counters[f"{tier}_loaded_tokens"])
        gap = router.gap_to_best_logit(model, range(4))
    record_property(f"a prefix from the {tier} tier", {"tokens_loaded": loaded, "gap_to_best_logit": gap})
    assert loaded == 288 and gap <= NEAR_TIE
