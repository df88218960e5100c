from dataclasses import replace

import numpy as np
import pytest
import torch

from cluster.model.memory import SAMPLER_ROWS
from cluster.requests import Sampling
from protos.worker_pb2 import LogitsProcessingSpec, Submit
from tests.support.checkpoints import tiny_checkpoint
from tests.support.logits_reference import close, processed_tokens, reference_logprobs
from tests.support.runner_driver import make_batch, on_ranks, poisoned_runner, random_prompts
from workers.engine.executor import _decode, _encode
from workers.runner.batch import StepOutput
from workers.sampling.draw import Draw
from workers.sampling.processors import LogitsProcessorFactory

SHORT, LONG = random_prompts(9, 100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


def with_logprobs(batch, rows, targets, widths):
    rows, targets, widths = (np.array(values, np.int32) for values in (rows, targets, widths))
    return replace(batch, logprob_rows=rows, logprob_targets=targets, logprob_widths=widths)


def assert_logprobs(entry, logprobs, token, width):
    top = logprobs.topk(width)
    assert entry.logprob == close(logprobs[token])
    assert list(entry.top_ids) == top.indices.tolist()
    assert list(entry.top_logprobs) == close(top.values)


def processor_for(folder, prompt, **logits_processing):
    logits_processing = LogitsProcessingSpec(**{"repetition_penalty": 1} | logits_processing)
    return LogitsProcessorFactory(folder, 259, frozenset({258})).build(
        Submit(token_ids=prompt, answer_start=len(prompt), logits_processing=logits_processing)
    )


@pytest.mark.parametrize("tp", [1, 2])
def test_prompt_logprobs_match_transformers_a_few_rows_at_a_time(folder, tp):
    """Logprob rows come with no draw, as a lone token that a graph would take, and beside a draw."""
    widths = [position % 4 for position in range(99)]
    steps = [
        with_logprobs(make_batch([(0, 0, LONG[:70])], []), range(70), LONG[1:71], widths[:70]),
        with_logprobs(make_batch([(0, 70, LONG[70:71])], []), [0], LONG[71:72], widths[70:71]),
        with_logprobs(make_batch([(1, 0, SHORT), (0, 71, LONG[71:])]), range(9, 37), LONG[72:], widths[71:]),
    ]

    def work(group):
        runner, sizes, reported = poisoned_runner(folder, group, graphs=True), [], []
        logits = runner.model.logits
        runner.model.logits = lambda hidden: sizes.append(len(hidden)) or logits(hidden)
        for batch in steps:
            draws = [] if group.rank() else [Draw(Sampling(), 0)] * len(batch.sample_rows)
            pending = runner.launch(_decode(_encode(batch)), draws)
            reported += pending.result().prompt_logprobs
        assert max(sizes) == SAMPLER_ROWS
        return reported, pending.result().token_ids

    (reported, tokens), *followers = on_ranks(tp, work)
    expected = reference_logprobs(folder, LONG)
    for entry, *wanted in zip(reported, expected[:-1], LONG[1:], widths, strict=True):
        assert_logprobs(entry, *wanted)
    assert tokens == [[reference_logprobs(folder, SHORT)[-1].argmax()], [expected[-1].argmax()]]
    assert all(result == ([], []) for result in followers)


@pytest.mark.parametrize("tp", [1, 2])
def test_logprobs_come_before_logits_processors_and_temperature(folder, tp):
    draws = [
        Draw(Sampling(), 9),
        Draw(Sampling(5.0, seed=1), 9, top_logprobs=0),
        Draw(Sampling(), 9, 20, processor_for(folder, SHORT, logit_bias={7: 100}), SHORT),
        Draw(Sampling(), 9, top_logprobs=1000),
    ]

    def work(group):
        batch = make_batch([(sequence, 0, SHORT) for sequence in range(4)])
        pending = poisoned_runner(folder, group).launch(batch, [] if group.rank() else draws)
        output = pending.result()
        return [token for [token] in output.token_ids], {row: one for row, [one] in output.logprobs.items()}

    tokens, reported = on_ranks(tp, work)[0]
    expected = reference_logprobs(folder, SHORT)[-1]
    assert list(reported) == [1, 2, 3] and tokens[2] == 7 and tokens[1] != tokens[0] == tokens[3]
    assert_logprobs(reported[1], expected, tokens[1], 0)
    assert_logprobs(reported[2], expected, 7, 20)
    assert list(reported[3].top_logprobs) == close(expected.sort(descending=True).values)


def test_half_precision_logprobs_are_float32(folder):
    runner, batch = poisoned_runner(folder, dtype="bfloat16"), make_batch([(0, 0, SHORT)])
    pending = runner.launch(batch, [Draw(Sampling(), 9, top_logprobs=259)])
    assert torch.tensor(pending.result().logprobs[0][0].top_logprobs).exp().sum() == pytest.approx(
        1, abs=1e-5
    )


def test_a_processed_answer_matches_transformers_through_graphs(folder):
    logits_processing = {"repetition_penalty": 1.4, "frequency_penalty": -3, "logit_bias": {7: 6}}
    runner, processor = (
        poisoned_runner(folder, graphs=True),
        processor_for(folder, SHORT, **logits_processing),
    )
    tokens, done = list(SHORT), 0
    for _ in range(12):
        draw = Draw(Sampling(), len(tokens), None, processor, tokens)
        pending, done = runner.launch(make_batch([(0, done, tokens[done:])]), [draw]), len(tokens)
        output = pending.result()
        assert output == StepOutput(output.token_ids)
        tokens += output.token_ids[0]
    assert (
        tokens[9:]
        == processed_tokens(folder, SHORT, 12, **logits_processing)
        != processed_tokens(folder, SHORT, 12)
    )


def test_a_failed_processor_is_reported_and_spares_its_neighbour(folder):
    broken = Draw(Sampling(), 9, None, processor_for(folder, SHORT[:-1], grammar='start: "é"'), SHORT)
    batch = make_batch([(0, 0, SHORT), (1, 0, SHORT)])
    pending = poisoned_runner(folder).launch(batch, [Draw(Sampling(), 9), broken])
    assert list(pending.result().failures) == [1]
    assert pending.result().token_ids[0][0] == reference_logprobs(folder, SHORT)[-1].argmax()
