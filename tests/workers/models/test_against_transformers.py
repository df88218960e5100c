import itertools
import json
from functools import cache

import pytest
import torch

from cluster.model.sharding import kv_routes
from tests.support.checkpoints import reference_logits, reference_tokens, tiny_checkpoint
from tests.support.runner_driver import (
    generate,
    make_batch,
    on_ranks,
    poisoned_runner,
    random_prompts,
    slots_of,
)

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e3}
MODELS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e3}}),
    "yarn-rope": ("qwen2", {"rope_parameters": YARN_ROPE}),
    "sharded": ("llama", {"max_shard_size": "60KB"}),
    "uneven": ("llama", {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}),
    "mistral": ("mistral", {"sliding_window": 19}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "attention_bias": True}),
}
PROMPTS = random_prompts(1, 14, 16, 41, 70)
COUNT = 10


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: tiny_checkpoint(tmp_path_factory.mktemp(name), architecture, **overrides)
        for name, (architecture, overrides) in MODELS.items()
    }


@cache
def expected_tokens(folder):
    return [reference_tokens(folder, prompt, COUNT) for prompt in PROMPTS]


def chunked_logits(runner, prompt):
    """Every position's logits, from ragged chunks that end inside pages."""
    other = PROMPTS[3]
    first = runner.logits(make_batch([(0, 0, other[:5]), (1, 0, prompt[:23])], range(5, 28)))
    rest = make_batch([(0, 5, other[5:6]), (1, 23, prompt[23:])], range(1, len(prompt) - 22))
    return torch.cat([first, runner.logits(rest)])


def assert_logits_match(logits, folder, prompt):
    torch.testing.assert_close(logits, reference_logits(folder, prompt), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kernels", ["", "pytorch"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_tokens(folders, name, kernels, monkeypatch):
    monkeypatch.setenv("BATON_KERNELS", kernels)
    runner = poisoned_runner(folders[name])
    assert_logits_match(chunked_logits(runner, PROMPTS[-1]), folders[name], PROMPTS[-1])
    expected = expected_tokens(folders[name])
    assert len({token for tokens in expected for token in tokens}) > 15, "too dull a model to prove anything"
    assert generate(runner, PROMPTS, COUNT) == expected


@pytest.mark.parametrize(
    "scaling", [None, LLAMA3_ROPE, {"type": "linear", "factor": 2.0}], ids=["none", "llama3", "linear"]
)
def test_old_rope_spelling(tmp_path, scaling):
    path = tiny_checkpoint(tmp_path) / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    path.write_text(json.dumps(config | {"rope_theta": 300.0, "rope_scaling": scaling}))
    assert_logits_match(chunked_logits(poisoned_runner(tmp_path), PROMPTS[-1]), tmp_path, PROMPTS[-1])


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.01)])
def test_half_precision_stays_close(folders, dtype, tolerance):
    runner = poisoned_runner(folders["qwen3"], dtype=dtype)
    logits, expected = chunked_logits(runner, PROMPTS[-1]), reference_logits(folders["qwen3"], PROMPTS[-1])
    assert runner.dtype == runner.cache.tensors[0].dtype == getattr(torch, dtype)
    assert (logits - expected).norm() < tolerance * expected.norm()


def test_the_packed_head_does_not_round_its_logits(folders):
    # In bfloat16 some processors give the head to oneDNN.
    logits = chunked_logits(poisoned_runner(folders["qwen3"], dtype="float16"), PROMPTS[-1])
    assert logits.dtype == torch.float32
    assert (logits != logits.half()).any()


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3"])
def test_static_buffers(folders, name):
    runner = poisoned_runner(folders[name], graphs=True)
    assert generate(runner, PROMPTS, COUNT) == expected_tokens(folders[name])
    assert runner.cache.tensors[0][:, :, 0].isnan().all(), "padding must store nothing"


@pytest.mark.parametrize(
    ("name", "tp", "graphs"),
    [
        ("llama-biased", 2, False),
        ("llama-tied", 2, True),
        ("qwen2", 4, True),
        ("qwen3", 4, False),
        ("sharded", 3, False),
        ("uneven", 2, False),
        ("uneven", 4, False),
    ],
)
def test_tensor_parallel(folders, name, tp, graphs):
    def work(group):
        runner = poisoned_runner(folders[name], group, graphs=graphs)
        return chunked_logits(runner, PROMPTS[-1]), generate(runner, PROMPTS, COUNT)

    results = on_ranks(tp, work)
    for logits, _ in results:
        assert_logits_match(logits, folders[name], PROMPTS[-1])
    assert results[0][1] == expected_tokens(folders[name])


@pytest.mark.parametrize(
    ("name", "source_tp", "target_tp"),
    [*itertools.product(["llama"], [1, 2, 4], [1, 2, 4]), ("uneven", 2, 4), ("uneven", 1, 2)],
)
def test_kv_moves_between_splits(folders, name, source_tp, target_tp):
    prompt = PROMPTS[3]
    cached = range(len(prompt) - 1)

    def prefill(group):
        runner = poisoned_runner(folders[name], group)
        runner.logits(make_batch([(5, 0, prompt[:-1])], []))
        return runner.shard.kv_heads.start, runner.cache.gather(slots_of(5, cached))

    def decode(group):
        runner = poisoned_runner(folders[name], group)
        for route in kv_routes([runner.spec.kv_heads], source_tp, target_tp):
            if route.target == group.rank():
                (first, kv), [heads] = gathered[route.source], route.heads
                kv = kv[heads.start - first : heads.stop - first]
                runner.cache.scatter(slots_of(0, cached), heads.start - runner.shard.kv_heads.start, kv)
        return generate(runner, [prompt], COUNT, computed=len(cached))

    gathered = on_ranks(source_tp, prefill)
    assert on_ranks(target_tp, decode)[0] == [reference_tokens(folders[name], prompt, COUNT)]
