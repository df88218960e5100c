"""Draft models and EAGLE-3 heads, on real runners."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.requests import Sampling
from deploy.model_check import _check
from tests.support.any_model import any_checkpoint
from tests.support.checkpoints import TINY_CONFIG, assert_equals_reference, config_folder, tiny_checkpoint
from tests.support.eagle3 import LAYERS, TAPS, drafts_of, head_logits, tiny_head
from tests.support.in_process import Worker, disaggregated
from tests.support.other_python import python_with
from tests.support.proposers import Three
from tests.support.runner_driver import random_prompts
from workers.models.loader import read_supported_spec, size_worker

PROMPTS = random_prompts(5, 70)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("target"), num_hidden_layers=LAYERS)


def finish(worker):
    while worker.scheduler.sequences:
        worker.step()


@pytest.mark.parametrize(("tp", "overlaps"), [(1, False), (2, True)])
def test_a_model_that_drafts_for_itself_is_always_right_on_the_kv_that_was_handed_over(target, tp, overlaps):
    prefill = Worker(target, draft=target)
    decode = Worker(target, tp, Three(), overlaps, draft=target, graphs=overlaps, speculates=True)
    for prompt, *found in zip(PROMPTS, *disaggregated(prefill, decode, PROMPTS, 24), strict=True):
        assert_equals_reference(target, prompt, *found)
    counters, alone = decode.scheduler.counters, Worker(target).ranks[0].cache.spec
    assert counters.speculative_accepted_tokens == counters.speculative_proposed_tokens > 20
    assert prefill.sent_bytes == 2 * alone.bytes_per_token * sum(map(len, PROMPTS))


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_draft_draws_with_the_targets_noise(target, overlaps):
    plain, drafted = Worker(target), Worker(target, 1, Three(), overlaps, draft=target)
    for worker in (plain, drafted):
        for number, prompt in enumerate(PROMPTS):
            worker.add(number, prompt, 30, sampling=Sampling(temperature=2, top_p=0.9, seed=number))
        finish(worker)
    counters = drafted.scheduler.counters
    assert drafted.answers == plain.answers
    assert counters.speculative_accepted_tokens == counters.speculative_proposed_tokens > 30


@pytest.mark.parametrize(
    ("family", "config"),
    [("mistral", {"sliding_window": 20, "vocab_size": 256}), ("gemma2", {"vocab_size": 300})],
)
def test_a_poor_draft_of_another_shape_changes_nothing(target, tmp_path, family, config):
    draft = tiny_checkpoint(tmp_path, family, num_key_value_heads=4, **config)
    prefill, decode = Worker(target, 2, draft=draft), Worker(target, 1, Three(), True, draft=draft)
    for prompt, *found in zip(PROMPTS, *disaggregated(prefill, decode, PROMPTS, 16), strict=True):
        assert_equals_reference(target, prompt, *found)
    assert decode.scheduler.counters.speculative_proposed_tokens > 20


@pytest.mark.parametrize(
    ("tp", "overlaps", "model_impl"), [(1, False, "native"), (2, True, "native"), (1, True, "transformers")]
)
def test_a_heads_logits_are_right_after_a_hand_off_and_accepted_proposals(
    target, tmp_path, tp, overlaps, model_impl
):
    head, prompt = tiny_head(tmp_path), PROMPTS[1]
    prefill = Worker(target, draft=head, model_impl=model_impl)
    decode = Worker(target, tp, Three(), overlaps, draft=head, graphs=overlaps, model_impl=model_impl)
    tokens, seen = prompt + Worker(target).generate([prompt], 20)[0], drafts_of(decode)
    sample, chains = decode.ranks[0]._sampler.sample, []

    def right_twice(logits, draws, out, shifts=None):
        """A random head is never right, so its first two proposals are put right."""
        failures = sample(logits, draws, out, shifts)
        if logits.isinf().any():
            position, chain = seen[-1][0], chains[-1] if chains else []
            if not chain or len(chain) == 3 or chain[-1] != position - 1:
                chains.append(chain := [])
            chain.append(position)
            out.fill_((tokens[position] + (len(chain) == 3)) % 259)
        return failures

    decode.ranks[0]._sampler.sample = right_twice
    [answer], _ = disaggregated(prefill, decode, [prompt], 20)
    assert prompt + answer == tokens and decode.scheduler.counters.speculative_accepted_tokens > 8
    found = iter(logits for _, logits in seen)
    for first, *later in chains[:4]:
        expected = head_logits(target, head, tokens[:first], tokens[first : first + len(later)])
        torch.testing.assert_close(torch.stack([next(found) for _ in expected]), expected, atol=2e-4, rtol=0)


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "options",
    [
        {"layers": {"model_type": "llama", "num_hidden_layers": 1}, "norm_before_residual": True},
        {
            "layers": {"model_type": "llama", "num_hidden_layers": 2},
            "norm_before_fc": True,
            "draft_vocab_size": 259,
        },
        {
            "layers": {"model_type": "qwen3", "num_hidden_layers": 1},
            "eagle_aux_hidden_state_layer_ids": [0, 3, 6, 7],
            "fc_norm": True,
            "norm_output": True,
        },
    ],
    ids=["llama", "two layers", "qwen3"],
)
def test_a_heads_logits_equal_those_of_speculators(target, tmp_path_factory, tmp_path, options):
    python = python_with(tmp_path_factory.getbasetemp() / "speculators", ["speculators==0.9.0"])
    tokens = PROMPTS[1] + Worker(target).generate([PROMPTS[1]], 13)[0]
    script = Path(__file__).parents[2] / "support" / "with_speculators.py"
    arguments = target, tmp_path, json.dumps({"draft_vocab_size": 100} | options), json.dumps(tokens)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run([python, "-P", script, *arguments], env=environment, check=True)

    worker, expected = Worker(target, 1, Three(), draft=tmp_path), torch.load(tmp_path / "logits.pt")
    seen = drafts_of(worker)
    spy = worker.ranks[0]._draw_proposals  # speculators feeds each step the true token.
    worker.ranks[0]._draw_proposals = lambda *given: spy(*given).fill_(tokens[seen[-1][0]])
    worker.generate([PROMPTS[1]], 13)
    assert len(seen) == 9
    for number, (position, logits) in enumerate(seen):
        step = number % 3
        torch.testing.assert_close(logits, expected[step, position - step - 2], atol=2e-4, rtol=0)


def test_a_heads_layers_are_read_in_each_layouts_numbering(target, tmp_path):
    def taps(**config):
        return list(read_supported_spec(target, draft=tiny_head(tmp_path, **config)).draft.eagle3.taps)

    assert taps() == taps(eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}) == TAPS
    assert taps(eagle_aux_hidden_state_layer_ids=[1, 3, 4]) == [1, 3, 4]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"vocab_size": 32000}, "32,000 tokens"),
        ({"architectures": ["EagleLlamaForCausalLM"]}, "only EAGLE-3"),
        ({"speculators_model_type": "dflash"}, "'dflash'"),
        ({"draft_vocab_size": 100, "hidden_size": 128}, "another model's head"),
        ({"draft_vocab_size": 100, "eagle_aux_hidden_state_layer_ids": [1, 2, 40]}, "has 8 layers"),
        ({"num_attention_heads": 1, "num_key_value_heads": 1}, "lower --tp"),
    ],
)
def test_a_draft_that_cannot_work_is_refused_by_name(target, tmp_path, config, reason):
    config_folder(tmp_path, TINY_CONFIG | {"model_type": "llama"} | config)
    with pytest.raises(SetupError, match=f"--speculate .*{reason}"):
        size_worker(read_supported_spec(target, draft=tmp_path), 2, "float32")


def test_a_draft_needs_the_same_tokenizer_and_a_model_without_recurrent_state(target, tmp_path):
    other = shutil.copytree(target, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {text: 255 - n for text, n in tokenizer["model"]["vocab"].items()}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(SetupError, match="another tokenizer"):
        _check(Settings(model=str(target), speculate=str(other)), in_host_memory=False)
    hybrid = any_checkpoint(tmp_path / "hybrid", "qwen3_5_text")
    with pytest.raises(SetupError, match=r"--speculate .*recurrent state"):
        _check(Settings(model=str(hybrid), speculate=str(target)), in_host_memory=False)


def test_a_head_may_be_narrower_than_its_target(tmp_path):
    wide, head = tiny_checkpoint(tmp_path / "wide", hidden_size=96), tmp_path / "head"
    tiny_head(head, target_hidden_size=96, eagle_aux_hidden_state_layer_ids=[0, 1])
    own = {"fc.weight": torch.randn(64, 2 * 96), "embed_tokens.weight": torch.randn(259, 64)}
    save_file(load_file(head / "model.safetensors") | own, head / "model.safetensors")
    worker = Worker(wide, 1, Three(), draft=head)
    assert worker.generate(PROMPTS, 8) == Worker(wide).generate(PROMPTS, 8)
    assert worker.scheduler.counters.speculative_proposed_tokens
