"""Checkpoints that llmcompressor and auto-round write from the default model, on 1+1 workers.

Set BATON_QUANTIZERS to a folder to keep the tools' environments and checkpoints between runs (about 15 GB).
"""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cluster.errors import SetupError
from tests.end_to_end.cases import STORY
from tests.support.bare import Bare
from tests.support.checkpoints import reference_logits
from tests.support.live import greedy
from tests.support.logits_reference import assert_logprobs
from tests.support.quantized_checkpoints import assert_weights_equal, loaded_weights
from tests.support.quantizers import write_with
from tests.support.runner_driver import make_batch, poisoned_runner
from workers.models.loader import read_supported_spec

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

SERVED = [
    ("llmcompressor", "FP8"),
    ("llmcompressor", "FP8_DYNAMIC"),
    ("llmcompressor", "FP8_BLOCK"),
    ("llmcompressor", "W8A8"),
    ("llmcompressor", "W4A16"),
    ("llmcompressor", "W4A16_ASYM"),
    ("llmcompressor", "MXFP4A16"),
    ("auto-round", "auto_gptq/W4A16"),
    ("auto-round", "auto_awq/W4A16/asym"),
    ("auto-round", "fp8/FP8_BLOCK"),
    ("auto-round", "auto_round/MXFP4"),
    ("auto-round", "auto_round/FP8_STATIC"),
    ("auto-round", "auto_gptq/W4A16/asym"),
    ("auto-round", "auto_round/W4A16"),
    ("auto-round", "auto_round/W8A16"),
    ("auto-round", "llm_compressor/INT8"),
    ("llmcompressor", "W8A16"),
    ("llmcompressor", "MXFP8A16"),
]
FUSED_LAYERS = 4 * 30


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return Path(os.environ.get("BATON_QUANTIZERS") or tmp_path_factory.mktemp("quantizers"))


@pytest.fixture
def written(root, tool, name):
    checkpoint, dequantized = write_with(tool, name, root)
    yield checkpoint, dequantized
    if not os.environ.get("BATON_QUANTIZERS"):
        shutil.rmtree(checkpoint.parent)


@pytest.fixture(scope="module")
def prompt(real_tokenizer):
    return real_tokenizer.encode(STORY)[:40]


def divergence(checkpoint, dequantized, prompt, **options):
    """The mean KL divergence from transformers in float32."""
    logits = poisoned_runner(checkpoint, **options).logits(make_batch([(0, 0, prompt)], range(len(prompt))))
    found, expected = logits.float().log_softmax(1), reference_logits(dequantized, prompt).log_softmax(1)
    return torch.nn.functional.kl_div(found, expected, reduction="batchmean", log_target=True)


@pytest.mark.parametrize(("tool", "name"), SERVED)
def test_a_tools_checkpoint_is_served(written, prompt):
    checkpoint, dequantized = written
    request = greedy(prompt, 6)
    request.logprobs, request.echo = 20, True
    settings = {"disaggregate": "always", "prefix_cache": False, "kv_tokens": 1024, "max_model_len": 128}
    with Bare(checkpoint, time_scale=4, **settings) as cluster:
        for tp in (1, 2):
            layers = loaded_weights(checkpoint, tp)
            assert len(layers) == tp * FUSED_LAYERS
            assert_weights_equal(layers, dequantized)
            cluster.reshape(prefill=[tp], decode=[tp])
            moved = cluster.rise("baton_kv_transfer_bytes_total")
            assert_logprobs(dequantized, prompt, cluster.grpc.Complete(request), 20)
            assert moved(awaiting=1) > 0
    assert divergence(checkpoint, dequantized, prompt, dtype="bfloat16") < 0.02


@pytest.mark.parametrize(("tool", "name"), [("llmcompressor", "FP8")])
def test_a_tools_kv_scales_are_used(written, prompt):
    checkpoint, dequantized = written
    tensors = load_file(checkpoint / "model.safetensors")
    runner = poisoned_runner(checkpoint, kv_cache_dtype="fp8")
    runner.cache.tensors[0].fill_(0)
    runner.logits(make_batch([(0, 0, prompt)]))
    assert all(tensors[f"model.layers.{layer}.self_attn.k_scale"] < 0.2 for layer in range(30))
    # Calibration puts a layer's largest key near the largest code. Unscaled, they would stay below 90.
    assert (runner.cache.tensors[0].float().abs().flatten(1).amax(1) > 224).all()
    assert divergence(checkpoint, dequantized, prompt, kv_cache_dtype="fp8") < 0.02


@pytest.mark.parametrize(("tool", "name"), [("llmcompressor", "NVFP4A16")])
def test_a_tools_nvfp4_is_refused_by_name(written):
    with pytest.raises(SetupError, match="NVFP4"):
        read_supported_spec(written[0])
