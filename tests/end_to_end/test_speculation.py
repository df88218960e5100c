"""Speculation on real clusters. Every other cluster in these tests speculates by n-grams too."""

import pytest

from tests.support.any_model import any_checkpoint
from tests.support.bare import Bare
from tests.support.checkpoints import is_reference_answer, tiny_checkpoint
from tests.support.eagle3 import LAYERS, tiny_head
from tests.support.live import Live, greedy, tokens_of
from tests.support.runner_driver import random_prompts

PROPOSED, ACCEPTED = (f"baton_speculative_{what}_tokens_total" for what in ("proposed", "accepted"))


def test_a_stop_string_inside_a_run_of_accepted_tokens_ends_the_answer(tiny_cluster):
    text = "abcdefghij " * 12
    accepted = tiny_cluster.rise(ACCEPTED)
    answer = tiny_cluster.openai.completions.create(
        model=tiny_cluster.model,
        prompt=text,
        max_tokens=200,
        stop="ghi!",
        logprobs=1,
        extra_body={"structured_outputs": {"choice": [f"{text}ghi! and more"]}},
    ).choices[0]
    assert (answer.text, answer.finish_reason) == (text, "stop")
    assert "".join(answer.logprobs.tokens).startswith(text) and accepted(awaiting=20) >= 20


def test_a_draft_models_answer_outlives_its_worker(tiny_model):
    shape = {"decode": 2, "decode_tp": 2, "disaggregate": "always", "kv_tokens": 2048}
    request = greedy(random_prompts(40)[0], 400, temperature=1, seed=5)
    with Bare(tiny_model, colocated=1, speculate="off") as plain:
        expected = tokens_of(plain.grpc.Generate(request))
        assert not plain.metric(PROPOSED)
    with Bare(tiny_model, speculate=str(tiny_model), **shape) as cluster:
        proposed, migrated = cluster.rise(PROPOSED), cluster.rise("baton_request_migrations_total")
        stream, begun, worker = cluster.begin_decoding(request)
        cluster.ranks_of(worker)[1].kill()
        assert begun + tokens_of(stream) == expected
        assert migrated(awaiting=1) and proposed(awaiting=1)
        assert cluster.metric(ACCEPTED) == cluster.metric(PROPOSED)


@pytest.mark.long
def test_baton_serve_takes_a_head_and_a_rollout_drops_it(tmp_path):
    target, [prompt] = tiny_checkpoint(tmp_path / "target", num_hidden_layers=LAYERS), random_prompts(50)
    flags = "--dtype", "float32", "--disaggregate", "always", "--speculate", tiny_head(tmp_path / "head")
    with Live(target, *flags) as cluster:
        proposed = cluster.rise(PROPOSED)
        assert is_reference_answer(target, prompt, cluster.over_grpc(prompt, 60)) and proposed(awaiting=1)
        assert any("speculation by an EAGLE-3 head" in line for line in cluster.output)

        hybrid = any_checkpoint(tmp_path / "hybrid", "qwen3_5_text")
        assert cluster.baton("rollout", str(hybrid), "--speculate", "ngram").endswith("is done\n")
        assert is_reference_answer(hybrid, prompt, cluster.over_grpc(prompt, 60))
        assert any("off, since the model has a recurrent state" in line for line in cluster.output)
