"""Experts, windows, latents and recurrent states on real workers."""

import pytest
from transformers import AutoTokenizer

from cluster.model.hub import fetch_model
from tests.end_to_end.cases import STORY
from tests.support.any_model import any_checkpoint
from tests.support.bare import Bare
from tests.support.checkpoints import is_reference_answer, reference_tokens
from tests.support.live import Live, fresh_salt, greedy, tokens_of
from tests.support.runner_driver import random_prompts

long = pytest.mark.long


@pytest.mark.parametrize(
    ("model_type", "prefill_tp", "decode_tp"),
    [
        ("qwen3_5_moe", 1, 2),
        pytest.param("gemma4", 4, 2, marks=long),
        pytest.param("gpt_oss", 2, 1, marks=long),
        pytest.param("deepseek_v3", 2, 3, marks=long),
        pytest.param("mistral", 1, 2, marks=long),
    ],
)
def test_answers_stay_exact_through_the_cache_preemption_and_a_death(
    tmp_path, model_type, prefill_tp, decode_tp
):
    folder = any_checkpoint(tmp_path, model_type, max_position_embeddings=512)
    shape = {"prefill_tp": prefill_tp, "decode_tp": decode_tp, "disaggregate": "always"}
    with Bare(folder, kv_tokens=256, max_step_tokens=64, **shape) as bare:
        moved, [long_prompt, prompt] = bare.rise("baton_kv_transfer_bytes_total"), random_prompts(200, 100)
        first = bare.over_grpc(prompt, 60)
        assert is_reference_answer(folder, prompt, first) and moved(awaiting=1) > 0

        turn = [*prompt, *first, 7, 8]
        second = bare.grpc.Complete(greedy(turn, 4))
        assert second.usage.cached_tokens >= 80 and is_reference_answer(folder, turn, list(second.token_ids))

        # The pool cannot hold both, so the background request gives way.
        preempted, request = bare.rise("baton_preemptions_total"), greedy(prompt, 150, fresh_salt())
        request.background = True
        stream, begun, _ = bare.begin_decoding(request)
        assert is_reference_answer(folder, long_prompt, bare.over_grpc(long_prompt, 4))
        assert is_reference_answer(folder, prompt, whole := begun + tokens_of(stream))
        assert preempted(awaiting=1) > 0

        migrated = bare.rise("baton_request_migrations_total")
        stream, begun, worker = bare.begin_decoding(greedy(prompt, 150))
        bare.ranks_of(worker)[0].kill()
        assert begun + tokens_of(stream) == whole
        assert migrated(awaiting=1) > 0
        bare.assert_clean()


@long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("model", ["openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_trained_model_gives_transformers_tokens(model, tp):
    folder = fetch_model(model, weights=True)
    story = AutoTokenizer.from_pretrained(folder).encode(STORY * 4)
    cases = [(story[:length], reference_tokens(folder, story[:length], 24)) for length in (1, 17, 90, 300)]
    with Live(model, "--dtype", "float32", "--tp", tp, "--disaggregate", "always") as cluster:
        moved = cluster.rise("baton_kv_transfer_bytes_total")
        cluster.assert_matches(cases)
        assert moved(awaiting=1) > 0
