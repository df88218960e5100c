"""Two prefill and two decode workers at TP 2 under load, so that transfers cross each other and all-reduces.

One card can run all eight ranks. The tests run in order on the same workers.
"""

import random
import time

import pytest

from cluster.config.settings import Settings
from cluster.model.memory import MIB
from tests.gpu.checkpoint import SHAPE, save_checkpoint
from tests.gpu.devices import ON_GPU, expect_nccl, free_bytes
from tests.gpu.real_workers import NEAR_TIE, SETTINGS, connected_workers

pytestmark = pytest.mark.gpu

SOAK_S, STREAMS, CHECKED_ANSWERS = 10, 16, 12
CANCELLED_SHARE = 0.1


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return folder, save_checkpoint(folder)


@pytest.fixture(scope="module")
def router(checkpoint):
    settings = Settings(model=str(checkpoint[0]), tp=2, **SETTINGS)
    with connected_workers(settings, ["prefill", "decode"] * 2, nccl=True) as router:
        yield router


def keep_busy(router, seconds):
    """Returns with requests still open."""
    chance, deadline = random.Random(len(router.prompts)), time.monotonic() + seconds
    while time.monotonic() < deadline:
        while len(router.open) < STREAMS:
            prompt = [chance.randrange(SHAPE.vocab) for _ in range(chance.randint(2, 200))]
            router.submit(
                chance.choice(router.prefill), chance.choice(router.decode), prompt, chance.randint(2, 8)
            )
            if chance.random() < CANCELLED_SHARE:
                router.cancel(chance.choice(list(router.open)))
        router.handle_report()


def check(router, model, since):
    answered = [attempt_id for attempt_id in router.answers if attempt_id >= since]
    gap = router.gap_to_best_logit(model, answered[-CHECKED_ANSWERS:])
    return expect_nccl(*router.transports()) | {"requests": len(answered), "gap_to_best_logit": gap}


def test_no_worker_stalls_and_answers_match_transformers(checkpoint, router, record_property):
    free = free_bytes()
    keep_busy(router, SOAK_S)
    router.finish()
    found = check(router, checkpoint[1], since=0)
    chunks = sum(int(worker.load().counters["kv_transfers"]) for worker in router.prefill)
    growth = {"gpu_growth_mib": (free - free_bytes()) / MIB} if ON_GPU else {}
    record_property("2+2 workers under load", found | {"chunks": chunks} | growth)
    assert found["requests"] and found["gap_to_best_logit"] <= NEAR_TIE
    assert len(router.transports()) == 8


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_others_go_on_when_a_worker_is_killed_under_load(checkpoint, router, role, record_property):
    keep_busy(router, 1)
    victim = getattr(router, role).pop()
    victim.kill()
    for attempt_id in [attempt_id for attempt_id, attempt in router.open.items() if victim in attempt]:
        router.cancel(attempt_id)
    killed_at = len(router.prompts)
    keep_busy(router, 1)
    router.finish()
    found = check(router, checkpoint[1], since=killed_at)
    record_property(f"after a {role} worker's death", found)
    assert found["requests"] and found["gap_to_best_logit"] <= NEAR_TIE
