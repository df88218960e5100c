import json

import pytest
import transformers

from cluster.errors import SetupError
from cluster.model.spec import (
    Rope,
    SamplingDefaults,
    read_model_spec,
    read_sampling_defaults,
    spec_from_config,
)
from tests.support.checkpoints import ARCHITECTURES, LLAMA_70B, config_folder

SPARSE_CONFIGS = [
    {},
    {"num_attention_heads": 64, "hidden_size": 1024},
    {"num_key_value_heads": 4, "head_dim": 48, "tie_word_embeddings": True, "eos_token_id": [5, 7]},
    {"sliding_window": None, "rope_theta": 1e6, "rope_scaling": None},
    {"use_sliding_window": True},
    {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}, "rope_theta": 9.0},
    {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 9.0},
]


@pytest.mark.parametrize("given", SPARSE_CONFIGS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_defaults_are_those_of_transformers(tmp_path, architecture, given):
    spec = read_model_spec(config_folder(tmp_path, {"model_type": architecture} | given))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert (spec.layers, spec.hidden_size, spec.mlp_size, spec.vocab_size, spec.max_positions) == (
        config.num_hidden_layers,
        config.hidden_size,
        config.intermediate_size,
        config.vocab_size,
        config.max_position_embeddings,
    )
    assert (spec.heads, spec.kv_heads) == (config.num_attention_heads, config.num_key_value_heads)
    assert spec.head_dim == getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    assert (spec.norm_eps, spec.tied) == (config.rms_norm_eps, config.tie_word_embeddings)
    rope = config.rope_parameters
    assert spec.rope == Rope(rope["rope_type"], rope["rope_theta"], rope.get("factor", 1.0))
    eos = config.eos_token_id
    assert spec.eos_ids == set(eos if isinstance(eos, list) else [] if eos is None else [eos])
    if architecture == "llama":
        assert spec.windows == (0,) * 32
    elif architecture == "mistral":
        assert spec.windows == (config.sliding_window or 0,) * 32
    else:
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
        assert list(spec.windows) == [config.sliding_window if slides else 0 for slides in sliding]


def test_both_rope_spellings_give_one_spec():
    new = {key: value for key, value in LLAMA_70B.items() if not key.startswith("rope")}
    new["rope_parameters"] = LLAMA_70B["rope_scaling"] | {"rope_theta": 500_000.0}
    assert spec_from_config(new) == spec_from_config(LLAMA_70B)
    assert spec_from_config(new).rope == Rope("llama3", 500_000.0, 8.0, 1.0, 4.0, 8192)


def test_end_of_sequence_ids_come_from_both_files(tmp_path):
    config_folder(tmp_path, {"model_type": "llama", "eos_token_id": 0})
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [8, 9]}))
    assert read_model_spec(tmp_path).eos_ids == {0, 8, 9}


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_parameters": {"full_attention": {"rope_type": "default"}}}, "rope_parameters"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"is_causal": False}, "is_causal"),
        ({"layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"hidden_size": "4096"}, "hidden_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"head_dim": 7}, "head_dim"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(given, named):
    with pytest.raises(SetupError, match=named):
        spec_from_config({"model_type": "qwen2"} | given)


@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff\xfe\xfd"])
def test_a_broken_config_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(SetupError, match=r"config\.json"):
        read_model_spec(tmp_path)


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (None, SamplingDefaults()),
        ({"temperature": None, "top_k": -1, "do_sample": True}, SamplingDefaults()),
        ({"temperature": 0.6, "top_k": 20, "min_p": 0.1}, SamplingDefaults(0.6, top_k=20, min_p=0.1)),
        (
            {"do_sample": False, "temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.1},
            SamplingDefaults(0, top_p=0.8, repetition_penalty=1.1),
        ),
    ],
)
def test_sampling_defaults(tmp_path, generation, expected):
    if generation is not None:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    assert read_sampling_defaults(tmp_path) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [("temperature", "hot"), ("top_p", 0), ("top_k", 1.5), ("min_p", True), ("repetition_penalty", 0)],
)
def test_a_bad_sampling_default_is_named(tmp_path, key, value):
    (tmp_path / "generation_config.json").write_text(json.dumps({key: value}))
    with pytest.raises(SetupError, match=f"{key} in generation_config"):
        read_sampling_defaults(tmp_path)
