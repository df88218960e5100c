"""Experts, windows, latents and recurrent states on real workers."""

import pytest
from transformers import AutoTokenizer

from cluster.model.hub import fetch_model
from tests.end_to_end.cases import STORY, tiny_cases
from tests.support.any_model import any_checkpoint
from tests.support.bare import Bare
from tests.support.checkpoints import is_reference_answer, reference_tokens
from tests.support.live import Live, concurrently, greedy, tokens_of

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
        moved = bare.rise("baton_kv_transfer_bytes_total")
        bare.assert_matches(tiny_cases(folder, count=3, longest=150), bare.over_grpc)
        assert moved(awaiting=1) > 0

        prompts, count = [[number] * 40 for number in (3, 4, 5)], 90
        first = bare.over_grpc(prompts[0], count)
        turn = [*prompts[0], *first, 7, 8]
        second = bare.grpc.Complete(greedy(turn, 4))
        assert second.usage.cached_tokens >= 32 and is_reference_answer(folder, turn, list(second.token_ids))

        # A worker expects a stop token to come, so it admits more than fits.
        expected = [reference_tokens(folder, prompt, count) for prompt in prompts]
        never = [min(set(range(259)).difference(*expected))]
        for _ in range(8):
            bare.over_grpc([9], 2, stop_token_ids=reference_tokens(folder, [9], 2)[1:], ignore_eos=True)
        preempted = bare.rise("baton_preemptions_total")
        assert concurrently(lambda ids: bare.over_grpc(ids, count, stop_token_ids=never), prompts) == expected
        assert preempted(awaiting=1) > 0 and first == expected[0]

        migrated = bare.rise("baton_request_migrations_total")
        stream, begun, worker = bare.begin_decoding(greedy(prompts[0], count))
        bare.ranks_of(worker)[0].kill()
        assert begun + tokens_of(stream) == first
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
