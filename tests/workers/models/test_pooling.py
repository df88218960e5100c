"""Embedding models and rerankers in a real engine, against transformers."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cluster.errors import SetupError
from cluster.model.pooling import MODES
from tests.support.embedders import (
    POSITIONS,
    TEXTS,
    amend,
    assert_close,
    reference_embedding,
    reference_logit,
    tiny_embedder,
    tiny_reranker,
    tokenizer_of,
)
from tests.support.pooling_worker import PoolingWorker
from workers.scheduling.admission import AGEING_S


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_embedder(tmp_path_factory.mktemp("bert"))


def ids_of(folder):
    return [[7], *tokenizer_of(folder)(TEXTS)["input_ids"]]


def assert_embeds(worker, folder, *how, tolerance=2e-5, **more):
    expected = torch.stack([reference_embedding(folder, ids, *how, **more) for ids in ids_of(folder)])
    assert_close(worker.vectors_of(ids_of(folder)), expected, tolerance)


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_an_encoder_equals_transformers_with_no_padding_and_no_cache(tmp_path, model_type, tp):
    folder = tiny_embedder(tmp_path, model_type)
    worker = PoolingWorker(folder, tp=tp)
    assert_embeds(worker, folder)
    assert [len(batch.token_ids) for batch in worker.batches] == [sum(map(len, ids_of(folder)))]
    assert worker.ranks[0].cache.tensors == []


@pytest.mark.parametrize("modes", [*((mode,) for mode in MODES), tuple(MODES)], ids="+".join)
def test_every_pooling_mode(tmp_path, modes):
    folder = tiny_embedder(tmp_path, modes=modes, normalize=False)
    assert_embeds(PoolingWorker(folder), folder, modes, normalize=False, tolerance=1e-4)


def test_another_activation_and_the_plain_kernels(tmp_path, monkeypatch):
    folder = tiny_embedder(tmp_path, hidden_act="gelu_new")
    assert_embeds(PoolingWorker(folder), folder)
    monkeypatch.setenv("BATON_KERNELS", "pytorch")
    assert_embeds(PoolingWorker(folder), folder)


@pytest.mark.parametrize(
    "settings", [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"quantization": "fp8"}], ids=str
)
def test_narrow_types_stay_near(bert, settings):
    found = PoolingWorker(bert, **settings).vectors_of(ids_of(bert))
    cosines = [float(found[n] @ reference_embedding(bert, ids).numpy()) for n, ids in enumerate(ids_of(bert))]
    assert 0.99 < min(cosines) < 1 - 1e-6


def test_the_batch_changes_no_bit_of_a_vector(bert):
    worker = PoolingWorker(bert)
    together = worker.vectors_of(ids_of(bert))
    assert np.array_equal(together, np.concatenate([worker.vectors_of([ids]) for ids in ids_of(bert)]))


def test_an_old_checkpoints_names_are_read(bert, tmp_path):
    folder = tiny_embedder(tmp_path)
    old = {
        "bert."
        + name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if "pooler" not in name
    }
    save_file(old, folder / "model.safetensors")
    assert_embeds(PoolingWorker(folder), bert)


@pytest.mark.parametrize(("model_type", "most"), [("bert", POSITIONS), ("roberta", POSITIONS - 2)])
def test_an_input_may_fill_every_position(tmp_path, model_type, most):
    folder, ids = tiny_embedder(tmp_path, model_type), [5] * most
    worker = PoolingWorker(folder, max_model_len=most, max_batch_size=1)
    assert_close(worker.vectors_of([ids])[0], reference_embedding(folder, ids))
    worker.submit(9, [*ids, 5])
    worker.run()
    assert "the limit is" in worker.failures[9]
    with pytest.raises(SetupError, match=f"{most} positions"):
        PoolingWorker(folder, max_model_len=most + 1)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_a_reranker_equals_transformers(tmp_path, model_type, tp):
    folder = tiny_reranker(tmp_path, model_type)
    pairs = tokenizer_of(folder)(["Who runs?"] * len(TEXTS), TEXTS)
    starts = [types.index(1) for types in pairs["token_type_ids"]] if model_type == "bert" else None
    logits = torch.stack([reference_logit(folder, "Who runs?", text) for text in TEXTS])
    assert_close(PoolingWorker(folder, tp=tp).vectors_of(pairs["input_ids"], starts)[:, 0], logits.sigmoid())
    amend(folder / "config_sentence_transformers.json", activation_fn="torch.nn.modules.linear.Identity")
    assert_close(PoolingWorker(folder, tp=tp).vectors_of(pairs["input_ids"], starts)[:, 0], logits)


@pytest.mark.parametrize(
    "settings", [{}, {"tp": 2}, {"model_impl": "transformers"}, {"overlaps": True}], ids=str
)
def test_a_last_token_embedder_takes_chunks_and_reuses_prefixes(tmp_path, settings):
    folder = tiny_embedder(tmp_path, "qwen3", ("lasttoken",), tie_word_embeddings=False)
    worker = PoolingWorker(folder, max_step_tokens=32, **settings)
    for _ in range(2):
        assert_embeds(worker, folder, ("lasttoken",))
    assert max(len(batch.token_ids) for batch in worker.batches) == 32
    assert worker.scheduler.counters.cached_tokens == sum((len(ids) - 1) // 16 * 16 for ids in ids_of(folder))


def test_a_decoder_that_pools_every_token_takes_inputs_whole(tmp_path):
    folder = tiny_embedder(tmp_path, "llama", ("weightedmean",))
    worker = PoolingWorker(folder, max_step_tokens=32)
    for _ in range(2):
        assert_embeds(worker, folder, ("weightedmean",))
    assert not worker.scheduler.counters.cached_tokens


def test_an_input_that_overflows_fails_alone(tmp_path):
    folder = tiny_embedder(tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][9] = 3e38
    tensors["embeddings.position_embeddings.weight"][3] = 3e38
    save_file(tensors, folder / "model.safetensors")
    worker = PoolingWorker(folder)
    worker.submit(0, [5, 6])
    worker.submit(1, [5, 6, 7, 9])
    worker.run()
    assert list(worker.vectors) == [0] and "--dtype" in worker.failures[1]
    assert_close(worker.vectors[0], reference_embedding(folder, [5, 6]))


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_is_computed_whole_and_within_the_steps_limits(bert, seed, overlaps):
    draw, worker = (
        random.Random(seed),
        PoolingWorker(bert, max_step_tokens=64, max_batch_size=6, overlaps=overlaps),
    )
    wanted = {}
    for number in range(150):
        wanted[number] = [draw.randrange(256) for _ in range(draw.choice([1, 3, 20, 64, 65, 192]))]
        worker.submit(number, wanted[number], background=draw.random() < 0.3)
        if draw.random() < 0.15:
            worker.command(cancels=[cancelled := draw.choice(list(wanted))])
            del wanted[cancelled]
        worker.now += 0.05
        if draw.random() < 0.5:
            worker.step()
    worker.run()
    for batch in worker.batches:
        assert np.array_equal(np.diff(batch.query_starts), batch.context_lens)
        assert len(batch.context_lens) <= 6 and (len(batch.token_ids) <= 64 or len(batch.context_lens) == 1)
    assert wanted.keys() <= worker.vectors.keys()
    for number in list(wanted)[::10]:
        assert_close(worker.vectors[number], reference_embedding(bert, wanted[number]))


def test_an_input_longer_than_a_step_is_not_starved_by_short_ones(bert):
    worker = PoolingWorker(bert, max_step_tokens=16, max_batch_size=16)
    worker.submit(0, [5] * 100)
    for number in range(1, 100):
        worker.submit(number, [5] * 4)
        worker.step()
        if 0 in worker.vectors:
            break
        worker.now += 0.25
    assert worker.now == AGEING_S
