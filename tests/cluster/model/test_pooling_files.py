"""Reading sentence-transformers' files, and refusing what Baton lacks by name."""

import json

import pytest

from cluster.config.parsing import parse_settings
from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.memory import limits_of
from cluster.model.pooling import detect_task, read_pooling
from deploy.model_check import with_task
from deploy.ray.devices import with_default_pools
from tests.support.checkpoints import TINY_CONFIG
from tests.support.embedders import ENCODER_CONFIG, amend
from workers.models.loader import size_worker, spec_for

PIPELINE = ("Transformer", "Pooling", "Normalize")
RERANKER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
SHARED, OPTIONS, POOLING = (
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
)


def described(folder, modules=("Transformer", "Pooling"), files=(), **config):
    amend(folder / "config.json", **{"model_type": "bert"} | ENCODER_CONFIG | config)
    if modules:
        types = [name if "." in name else f"sentence_transformers.models.{name}" for name in modules]
        listed = [{"path": f"1_{kind.rpartition('.')[2]}", "type": kind} for kind in types]
        (folder / "modules.json").write_text(json.dumps(listed))
        amend(folder / POOLING)
    for name, settings in dict(files).items():
        amend(folder / name, **settings)
    return folder


def limits(folder, **flags):
    settings = with_task(Settings(model=str(folder), **flags))
    [size] = size_worker(spec_for(settings, on_gpu=False), 1, "float32")
    return limits_of(settings, "prefill", size.spec, gpu=False)


def test_an_embedding_model_gets_only_a_prefill_pool_even_on_one_gpu(tmp_path):
    settings = with_default_pools(with_task(Settings(model=str(described(tmp_path)), prefill="0:3")), gpus=1)
    assert (settings.task, settings.bounds, settings.speculation) == ("embed", {"prefill": (0, 3)}, "off")
    assert with_default_pools(with_task(Settings(model=str(tmp_path))), gpus=1).pools == {"prefill": 1}


def test_old_and_new_files_read_alike(tmp_path):
    old = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    assert read_pooling(described(tmp_path, files={POOLING: old}), "embed").modes == ("cls", "mean")
    new = ["sentence_transformers.base.modules.transformer.Transformer", "Pooling", "Normalize"]
    spec = read_pooling(described(tmp_path, new, {POOLING: {"pooling_mode": "lasttoken"}}), "embed")
    assert (spec.modes, spec.normalize) == (("lasttoken",), True)


def test_the_length_limit_is_the_models_own_unless_a_flag_raises_it(tmp_path):
    assert (
        limits(described(tmp_path, files={"tokenizer_config.json": {"model_max_length": 1e30}})).max_model_len
        == 202
    )
    assert (
        limits(described(tmp_path, files={"tokenizer_config.json": {"model_max_length": 99}})).max_model_len
        == 99
    )
    assert limits(described(tmp_path, files={OPTIONS: {"max_seq_length": 64}})).max_model_len == 64
    assert limits(tmp_path, max_model_len=200).max_model_len == 200


@pytest.mark.parametrize(
    ("model", "named"),
    [
        ({"modules": ("Transformer", "Pooling", "Dense", "Normalize")}, "the module Dense"),
        ({"modules": ("StaticEmbedding",)}, "the module StaticEmbedding"),
        ({"modules": ("custom_st.Transformer", "Pooling")}, "the module custom_st.Transformer"),
        ({"modules": ("Transformer", "Normalize", "Pooling")}, "the order"),
        ({"modules": ("Transformer",)}, "no Pooling module"),
        ({"files": {POOLING: {"pooling_mode": "median"}}}, "pooling_mode 'median'"),
        (
            {"files": {POOLING: {"include_prompt": False}, SHARED: {"prompts": {"q": "Q: "}}}},
            "include_prompt",
        ),
        ({"files": {SHARED: {"default_prompt_name": "gone"}}}, "default_prompt_name"),
        ({"files": {OPTIONS: {"query_length": 32}}}, "query_length"),
        ({"files": {OPTIONS: {"modality_config": {"message": {}}}}}, "'message'"),
        ({"files": {OPTIONS: {"max_seq_length": "long"}}}, "max_seq_length"),
        ({"files": {OPTIONS: {"processor_kwargs": {"model_max_length": 16}}}}, "processor_kwargs"),
        (
            {"modules": PIPELINE, "files": {"1_Normalize/config.json": {"module_input_name": "x"}}},
            "module_input_name 'x'",
        ),
        ({"position_embedding_type": "alibi"}, "alibi"),
        ({"auto_map": {"AutoModel": "modeling.Own"}}, "auto_map"),
        ({"model_type": "mpnet"}, "mpnet model.*Baton embeds with bert"),
        ({"model_type": "electra"}, "electra model"),
        ({"model_type": "qwen3", "is_causal": False, **TINY_CONFIG}, "qwen3 model"),
        ({"modules": (), **RERANKER, "id2label": {"0": "no", "1": "yes"}}, "2 labels"),
        (
            {"modules": (), **RERANKER, "model_type": "deberta-v2"},
            "'deberta-v2'.*rerankers of the types bert",
        ),
        ({"modules": (), **RERANKER, "sbert_ce_default_activation_function": "torch.nn.Tanh"}, "Tanh"),
        ({"modules": ()}, "--task embed"),
    ],
)
def test_what_baton_lacks_is_refused_by_name(tmp_path, model, named):
    with pytest.raises(SetupError, match=named):
        limits(described(tmp_path, **model))


@pytest.mark.parametrize("content", ["7", "[1]", '[{"type": 1, "path": ""}]', "["])
def test_a_damaged_list_of_modules_is_named(tmp_path, content):
    (described(tmp_path) / "modules.json").write_text(content)
    with pytest.raises(SetupError, match=r"modules\.json"):
        detect_task(tmp_path)


@pytest.mark.parametrize(
    "flags",
    [
        *({name: 1} for name in ("decode", "colocated", "workers", "decode_tp", "kv_host_gib")),
        *({"speculate": "ngram"}, {"disaggregate": "always"}, {"kv_transfer": "nccl"}, {"kv_tokens": 4096}),
        *({"kv_cache_dtype": "fp8"}, {"kv_disk": "/kv"}, {"model_impl": "native"}),
    ],
    ids=str,
)
def test_a_flag_that_an_encoder_cannot_use_is_refused_by_name(tmp_path, flags):
    with pytest.raises(SetupError, match="--" + next(iter(flags)).replace("_", "-")):
        limits(described(tmp_path), **flags)


def test_a_cluster_takes_only_models_of_its_own_task(tmp_path):
    with pytest.raises(SetupError, match="is an embedding model, but a language model is needed"):
        read_pooling(described(tmp_path / "a"), "auto")
    with pytest.raises(SetupError, match="is a language model, but an embedding model is needed"):
        read_pooling(described(tmp_path, (), model_type="llama"), "embed")
    with pytest.raises(SetupError, match="is a reranker, but an embedding model is needed"):
        read_pooling(described(tmp_path, (), **RERANKER), "embed")


def test_the_task_can_be_forced(tmp_path):
    assert read_pooling(described(tmp_path, ()), "embed").modes == ("mean",)
    assert read_pooling(described(tmp_path, model_type="llama"), "generate") is None
    assert parse_settings({"task": "score", "runner": "pooling"}).task == "rerank"


def test_a_language_model_that_scores_by_its_logits_still_generates(tmp_path):
    folder = described(tmp_path, ("Transformer", "LogitScore"), model_type="qwen3")
    assert with_task(Settings(model=str(folder))).generates and read_pooling(folder, "auto") is None
    with pytest.raises(SetupError, match="the module LogitScore"):
        read_pooling(folder, "rerank")


def test_a_serve_config_is_refused_for_its_flags_but_not_for_a_model_that_is_elsewhere(tmp_path):
    assert with_task(Settings(model=str(tmp_path)), must_read=False).task == "auto"
    with pytest.raises(SetupError, match="--speculate"):
        with_task(Settings(model=str(described(tmp_path)), speculate="ngram"), must_read=False)
