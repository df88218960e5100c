"""An encoder on the Triton kernels."""

import pytest
import torch

from tests.gpu.devices import DEVICE, ON_GPU
from tests.gpu.encoder_errors import encoder_faults
from tests.support.embedders import TEXTS, assert_close, reference_embedding, tiny_embedder, tokenizer_of
from tests.support.pooling_worker import PoolingWorker
from workers.kernels.cuda import CudaKernels
from workers.runner import model_runner, warm_up

pytestmark = pytest.mark.gpu


def test_an_encoders_kernels_match_the_reference(record_property):
    lengths, heads = ([1, 512, 37, 8192], 16) if ON_GPU else ([1, 37], 2)
    assert encoder_faults(lengths, heads, 64, torch.bfloat16, DEVICE) == {}
    record_property("encoder kernels", {"tokens": sum(lengths)})


def test_an_encoder_equals_transformers(tmp_path, monkeypatch, record_property):
    monkeypatch.setattr(model_runner, "select_kernels", lambda device: CudaKernels())
    if not ON_GPU:  # Triton's interpreter is slow, and has nothing to warm up.
        monkeypatch.setattr(warm_up, "prompts", lambda *_: [])
        monkeypatch.setattr(warm_up, "every_size", lambda *_: [])
    folder, texts = tiny_embedder(tmp_path, "roberta"), TEXTS if ON_GPU else TEXTS[:2]
    found = PoolingWorker(folder, device=DEVICE, overlaps=True).vectors_of(
        tokenizer_of(folder)(texts)["input_ids"]
    )
    assert_close(found, torch.stack([reference_embedding(folder, text) for text in texts]), 1e-4)
    record_property("embeddings", {"texts_equal": len(texts)})
