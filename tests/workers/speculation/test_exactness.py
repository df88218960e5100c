"""A real model gives the same answers with any proposer as with none."""

import json

import pytest
from llguidance import LLMatcher

from protos.worker_pb2 import Submit
from tests.support.any_model import any_checkpoint
from tests.support.checkpoints import EOS_ID, assert_equals_reference, tiny_checkpoint
from tests.support.in_process import Worker, disaggregated
from tests.support.proposers import RIGHTNESS, knowing
from tests.support.runner_driver import poisoned_runner, random_prompts
from tests.support.traffic import random_submit, serve
from workers.sampling.processors import LogitsProcessorFactory
from workers.speculation.ngram import NgramProposer

SUBMITS = [random_submit(seed, 259, longest_answer=30) for seed in range(24)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def plain(folder):
    logprobs = {}
    return serve(poisoned_runner(folder), SUBMITS, overlap=False, logprobs=logprobs), logprobs


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("kind", [*RIGHTNESS, "ngram"])
def test_sampling_penalties_grammars_and_logprobs(folder, plain, kind, graphs):
    (answers, expected), logprobs = plain, {}
    proposer = NgramProposer() if kind == "ngram" else knowing([[], *answers], kind)
    runner = poisoned_runner(folder, graphs=graphs, speculates=True)
    assert serve(runner, SUBMITS, overlap=False, proposer=proposer, at_once=3, logprobs=logprobs) == answers
    assert expected and all(logprobs[key] == value for key, value in expected.items())


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("kind", RIGHTNESS)
def test_sampled_steps_that_overlap(folder, plain, kind, graphs):
    """The host's sampler cannot overlap a logits processor. tests/gpu has that case."""
    chosen = [n for n, submit in enumerate(SUBMITS) if not submit.HasField("logits_processing")]
    runner, proposer = poisoned_runner(folder, graphs=graphs), knowing([[], *plain[0]], kind)
    found = serve(runner, [SUBMITS[n] for n in chosen], overlap=True, proposer=proposer, at_once=2)
    assert found == [plain[0][n] for n in chosen]


@pytest.mark.parametrize(("model_type", "tp"), [("mistral", 2), ("gpt_oss", 1), ("deepseek_v3", 1)])
def test_windows_experts_and_latents_across_a_hand_off(tmp_path, model_type, tp):
    folder, prompts = any_checkpoint(tmp_path, model_type), random_prompts(5, 40)
    prefill = Worker(folder)
    proposer = knowing(prefill.generate(prompts, 30), "random")
    decode = Worker(folder, tp, proposer, overlaps=True, graphs=True)
    for prompt, *found in zip(prompts, *disaggregated(prefill, decode, prompts, 30), strict=True):
        assert_equals_reference(folder, prompt, *found)
    assert decode.scheduler.counters.speculative_accepted_tokens > 5


def test_tokens_that_a_real_grammar_forces_are_proposed_and_accepted(folder):
    properties = {"a_long_name_for_a_flag": {"type": "boolean"}, "another_long_name": {"enum": ["x", "y"]}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    grammar = LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_flexible": False})
    processing = {"grammar": grammar, "repetition_penalty": 1.2}
    submit = Submit(token_ids=[7], answer_start=1, stop_ids=[EOS_ID], logits_processing=processing)
    factory, answers = LogitsProcessorFactory(folder, 259, frozenset([EOS_ID])), []
    for proposer in (None, NgramProposer()):
        worker = Worker(folder, proposer=proposer)
        worker.add(0, [7], 200, processor=factory.build(submit), stop_ids=frozenset([EOS_ID]))
        while worker.scheduler.sequences:
            worker.step()
        answers.append(worker.answers[0])
    assert answers[0] == answers[1] and set(json.loads(bytes(answers[0][:-1]))) == set(properties)
    assert worker.scheduler.counters.speculative_accepted_tokens >= 30
