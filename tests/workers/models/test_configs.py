"""What each family makes of a config.json, and what it refuses."""

import pytest
import torch
import transformers

from cluster.errors import SetupError
from cluster.model.spec import spec_from_config
from tests.support.checkpoints import ARCHITECTURES, LLAMA_70B, TINY_CONFIG, config_folder
from workers.layers.rope import frequencies_of
from workers.models.loader import read_supported_spec, size_worker
from workers.models.registry import FAMILIES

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


def test_every_family_is_tested():
    assert set(FAMILIES) == set(ARCHITECTURES)


@pytest.mark.parametrize("given", SPARSE_CONFIGS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_defaults_are_those_of_transformers(tmp_path, architecture, given):
    spec = read_supported_spec(config_folder(tmp_path, {"model_type": architecture} | given))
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
    for key in ("rms_norm_eps", "tie_word_embeddings", "rope_parameters", "eos_token_id"):
        assert getattr(spec.config, key) == getattr(config, key)
    [size] = size_worker(spec, 1, "auto")
    windows = [layer.window for layer in size.cache.layers]
    if architecture == "llama":
        assert windows == [0] * 32
    elif architecture == "mistral":
        assert windows == [config.sliding_window or 0] * 32
    else:
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
        assert windows == [config.sliding_window if slides else 0 for slides in sliding]


def test_both_rope_spellings_give_one_spec():
    new = {key: value for key, value in LLAMA_70B.items() if not key.startswith("rope")}
    new["rope_parameters"] = LLAMA_70B["rope_scaling"] | {"rope_theta": 500_000.0}
    assert (
        spec_from_config(new)
        == spec_from_config(LLAMA_70B)
        != spec_from_config(LLAMA_70B | {"rope_theta": 9.0})
    )
    assert spec_from_config(new).config.rope_parameters == new["rope_parameters"]
    assert torch.equal(
        frequencies_of(spec_from_config(new))[0], frequencies_of(spec_from_config(LLAMA_70B))[0]
    )


@pytest.mark.parametrize(
    "given",
    [
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"model_type": "mistral", "attention_bias": True, "mlp_bias": True},
        {"model_type": "qwen2", "mlp_bias": True},
        {"model_type": "qwen3"},
        {"model_type": "qwen3", "attention_bias": True},
    ],
)
def test_a_family_has_exactly_the_weights_of_transformers_model(given):
    spec = spec_from_config(TINY_CONFIG | given)
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(spec.config)
    assert size_worker(spec, 1, "bfloat16")[0].weight_bytes == 2 * reference.num_parameters()


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"type": "spiral", "factor": 4.0}}, "spiral"),
        ({"rope_scaling": {"type": "linear", "factor": "4"}}, "RoPE"),
        ({"rope_scaling": {"type": "linear", "factor": 0.0}}, "RoPE"),
        ({"rope_theta": -1.0}, "RoPE"),
        ({"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_parameters": {"full_attention": {"rope_type": "default"}}}, "rope_parameters"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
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
def test_what_is_not_implemented_is_refused_by_name(tmp_path, given, named):
    with pytest.raises(SetupError, match=named):
        size_worker(
            read_supported_spec(
                config_folder(tmp_path, {"model_type": "qwen2"} | given), model_impl="native"
            ),
            1,
            "auto",
        )


@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff\xfe\xfd"])
def test_a_broken_config_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(SetupError, match=r"config\.json"):
        read_supported_spec(tmp_path)
