"""What logits processors and logprobs should come to, worked out from transformers' logits and processors."""

from collections import Counter

import pytest
import torch
import transformers

from tests.support.checkpoints import reference_logits


def processed(
    logits, prompt, answer, *, presence_penalty=0, frequency_penalty=0, repetition_penalty=1, logit_bias=None
):
    """One row. The first two steps are transformers' own, in its order; the last is OpenAI's formula."""
    tokens, logits = torch.tensor([[*prompt, *answer]]), logits.float()[None].clone()
    if logit_bias:
        biases = {(token,): float(bias) for token, bias in logit_bias.items()}
        logits = transformers.SequenceBiasLogitsProcessor(biases)(tokens, logits)
    logits = transformers.RepetitionPenaltyLogitsProcessor(float(repetition_penalty))(tokens, logits)[0]
    for token, count in Counter(answer).items():
        logits[token] -= presence_penalty + count * frequency_penalty
    return logits


def processed_tokens(folder, prompt, count, **logits_processing):
    """Greedy, with no stop at EOS."""
    answer = []
    for _ in range(count):
        logits = reference_logits(folder, [*prompt, *answer])[-1]
        answer.append(int(processed(logits, prompt, answer, **logits_processing).argmax()))
    return answer


def reference_logprobs(folder, token_ids):
    """Row i is the distribution of token i + 1."""
    return reference_logits(folder, token_ids).log_softmax(1)


def close(expected):
    return pytest.approx(expected.tolist(), abs=5e-4)


def assert_logprobs(folder, prompt_ids, answer, width):
    """Compares the answer to a request that had `echo` and `logprobs` with transformers' values."""
    tokens, entries = [*prompt_ids, *answer.token_ids], [*answer.prompt_logprobs, *answer.logprobs]
    expected = reference_logprobs(folder, tokens)[:-1]
    assert [entry.token_id for entry in entries] == tokens
    assert not entries[0].HasField("logprob")
    assert [entry.logprob for entry in entries[1:]] == close(expected[range(len(expected)), tokens[1:]])
    alternatives = [(row, top) for row, entry in enumerate(entries[1:]) for top in entry.top]
    listed = [top.logprob for _, top in alternatives]
    assert listed == close(expected.topk(width).values.flatten())
    assert listed == close(
        expected[[row for row, _ in alternatives], [top.token_id for _, top in alternatives]]
    )
