"""How far bfloat16 moves a real model's log-probabilities. `pytest -s` prints the figures."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cluster.model.hub import fetch_model
from tests.support.runner_driver import make_batch, poisoned_runner

TEXT = (
    "The lighthouse keeper climbed the stairs every evening at six, trimmed the wick, and wrote the weather "
    "in a green notebook. In the winter of 1911 the supply boat was 23 days late, so he lived on oatmeal.\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
    "Question: why does ice float on water? Answer: because it is less dense than the liquid."
)
DECODED = 8  # The last tokens go one at a time.


def errors(logits, reference):
    """Means over the positions. The error is a log-probability's, weighted by its token's probability."""
    actual, expected = logits.float().log_softmax(1), reference.log_softmax(1)
    weighted = expected.exp() * (expected - actual)
    return {"KL divergence": float(weighted.sum(1).mean()), "error": float(weighted.abs().sum(1).mean())}


@pytest.mark.slow
def test_bfloat16_is_as_close_to_float32_as_transformers_own_is():
    folder = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    ids = AutoTokenizer.from_pretrained(folder).encode(TEXT)
    with torch.no_grad():
        reference, theirs = (
            AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(torch.tensor([ids])).logits[0]
            for dtype in (torch.float32, torch.bfloat16)
        )
    runner, prompt = poisoned_runner(folder, dtype="bfloat16"), len(ids) - DECODED
    steps = [make_batch([(0, 0, ids[:prompt])], range(prompt))]
    steps += [make_batch([(0, at, [ids[at]])]) for at in range(prompt, len(ids))]
    ours = errors(torch.cat([runner.logits(step) for step in steps]), reference)
    allowed = errors(theirs, reference)
    print(f"\n{len(ids)} tokens, {runner.kernels.name}: {ours}, transformers: {allowed}")
    assert all(ours[name] <= allowed[name] for name in ours)
