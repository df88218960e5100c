"""A model of the transformers back end, on the Triton kernels and in CUDA graphs."""

import pytest

from tests.gpu.devices import DEVICE, ON_GPU
from tests.support.any_model import any_checkpoint
from tests.support.checkpoints import assert_equals_reference
from tests.support.in_process import Worker, disaggregated
from tests.support.runner_driver import random_prompts
from workers.kernels.cuda import CudaKernels
from workers.runner import model_runner, warm_up

pytestmark = pytest.mark.gpu

PROMPTS, COUNT = (random_prompts(5, 70), 20) if ON_GPU else (random_prompts(18), 2)


def test_a_hybrid_with_experts_equals_transformers(tmp_path, monkeypatch, record_property):
    monkeypatch.setattr(model_runner, "select_kernels", lambda device: CudaKernels())
    if not ON_GPU:  # Triton's interpreter is slow, and has nothing to warm up.
        monkeypatch.setattr(warm_up, "every_path", lambda *_: [])
        monkeypatch.setattr(warm_up, "every_size", lambda *_: [])
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = any_checkpoint(tmp_path, "qwen3_next", **layers)
    prefill, decode = (
        Worker(folder, device=DEVICE, graphs=graphs, max_batch_size=2) for graphs in (False, True)
    )
    for prompt, *found in zip(PROMPTS, *disaggregated(prefill, decode, PROMPTS, COUNT), strict=True):
        assert_equals_reference(folder, prompt, *found)
    record_property("transformers back end", {"tokens_equal": len(PROMPTS) * COUNT})
