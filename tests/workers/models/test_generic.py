"""The transformers back end, on one tiny model of each kind. `test_every_model.py` tries all the others."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from cluster.errors import SetupError
from tests.support.any_model import WINDOW, any_checkpoint
from tests.support.checkpoints import TINY_CONFIG, assert_equals_reference, config_folder, reference_logits
from tests.support.in_process import Worker, disaggregated
from tests.support.quantized_checkpoints import FORMATS, declare, quantized_checkpoint, random_module
from tests.support.runner_driver import make_batch, poisoned_runner, random_prompts
from workers.models.generic.trial import recipe_for
from workers.models.loader import read_supported_spec, size_worker

PROMPTS = random_prompts(5, 70)
KINDS = {
    "gpt2": "learned positions, and fused projections that no plan splits",
    "gemma2": "soft caps and windows",
    "gpt_oss": "sinks, and stacked experts with biases",
    "gemma4": "a vision tower, and layers with other heads than the rest",
    "deepseek_v3": "latents, and shared experts",
    "qwen3_next": "recurrent states",
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e3}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda model_type: any_checkpoint(tmp_path_factory.mktemp(model_type), model_type))


def assert_served_right(folder, prefill, decode, count=20, tolerance=5e-4):
    for prompt, *found in zip(PROMPTS, *disaggregated(prefill, decode, PROMPTS, count), strict=True):
        assert_equals_reference(folder, prompt, *found, tolerance)


@pytest.mark.parametrize("model_type", KINDS)
def test_a_hand_off_between_unequal_workers_equals_transformers(tiny, model_type):
    folder = tiny(model_type)
    prefill, decode = Worker(folder, 2), Worker(folder, graphs=True)
    assert_served_right(folder, prefill, decode)
    assert decode.ranks[0].model.capturable
    halves, [whole] = (size_worker(decode.ranks[0].spec, tp, "float32") for tp in (2, 1))
    assert max(half.weight_bytes for half in halves) < 0.7 * whole.weight_bytes


def test_only_windows_latents_and_states_are_sent(tiny):
    def sent(model_type):
        prefill, decode = Worker(tiny(model_type)), Worker(tiny(model_type))
        disaggregated(prefill, decode, PROMPTS[1:], 2)
        return prefill.sent_bytes // 4

    # The window reaches back from the prompt's last page border, in whole pages.
    heads, state = 2 * 2 * 16, 4 * (2 * 8 * 16 + 3 * (2 * 8 + 2 * 16))
    assert (WINDOW, sent("gemma2")) == (19, 2 * heads * (70 + 38))
    assert sent("deepseek_v3") == 4 * 70 * (32 + 8)
    assert sent("qwen3_next") == 2 * (70 * heads + state)


@pytest.mark.parametrize(
    ("model_type", "rope", "context"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e3}, 512),
        ("phi3", LONG_ROPE | {"original_max_position_embeddings": 256}, 256),
        ("glm4", {"rope_type": "yarn", "factor": 4.0, "partial_rotary_factor": 0.5, "rope_theta": 1e3}, 512),
    ],
)
def test_rope_types(tmp_path, model_type, rope, context):
    more = {key: rope[key] for key in rope if key.startswith("original")}
    folder = any_checkpoint(tmp_path, model_type, rope_parameters=rope, **more)
    worker = Worker(folder)
    assert_served_right(folder, worker, Worker(folder), count=4)
    spec, model = worker.ranks[0].spec, worker.ranks[0].model
    assert (spec.model_impl, spec.max_positions, model.capturable) == ("transformers", context, True)


@pytest.mark.parametrize(
    ("model_type", "name"), [("deepseek_v3", "fp8-block"), ("qwen3_next", "w4a16-asymmetric")]
)
def test_a_quantised_checkpoint_equals_its_dequantised_weights(tiny, tmp_path, model_type, name):
    def quantizes(module):
        return "proj" in module and not module.endswith("in_proj_ba")

    folder, dequantized = quantized_checkpoint(tiny(model_type), tmp_path, name, quantizes)
    assert_served_right(dequantized, Worker(folder), Worker(folder, 2), count=4)


def test_gpt_oss_reads_its_stacked_mxfp4_experts(tiny, tmp_path):
    folder, dequantized = quantized_checkpoint(tiny("gpt_oss"), tmp_path, "mxfp4", lambda module: False)
    wide, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    narrow = dict(wide)
    for key in [key for key in wide if key.endswith("_proj")]:
        parts, weights = zip(
            *(random_module(FORMATS["mxfp4"], e.T.shape, generator) for e in narrow.pop(key)), strict=True
        )
        wide[key] = torch.stack(weights).mT.contiguous()
        narrow |= {
            f"{key}_{x}": torch.stack([each[f"weight_{x}"] for each in parts]) for x in ("blocks", "scales")
        }
    save_file(narrow, folder / "model.safetensors")
    save_file(wide, dequantized / "model.safetensors")
    declare(folder, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]})
    assert_served_right(dequantized, Worker(folder), Worker(folder, 2), count=4)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt_oss", {"quantization": "int8", "dtype": "bfloat16"}),
        ("gpt2", {"quantization": "int8"}),
        ("hunyuan_v1_moe", {"dtype": "bfloat16"}),  # Its router is a float32 linear layer.
        ("deepseek_v3", {"kv_cache_dtype": "fp8"}),
        ("qwen3_5_text", {"dtype": "float16"}),
    ],
)
def test_narrow_types_stay_close(tmp_path, model_type, options):
    folder, prompt = any_checkpoint(tmp_path, model_type, gain=0.5), PROMPTS[1]
    logits = poisoned_runner(folder, **options).logits(make_batch([(0, 0, prompt)], range(len(prompt))))
    expected = reference_logits(folder, prompt)
    # The median passes over the few tokens that a rounding sends to another expert.
    assert 1e-4 < ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05


@pytest.mark.parametrize(
    ("config", "fuses"),
    [
        ({"model_type": "granite"}, True),
        ({"model_type": "olmo", "clip_qkv": 8.0}, False),
        ({"model_type": "ministral3", "max_position_embeddings": 1 << 18}, False),  # It scales late queries.
    ],
)
def test_attention_is_fused_only_if_it_is_the_same_at_any_size_and_position(tmp_path, config, fuses):
    spec = read_supported_spec(config_folder(tmp_path, TINY_CONFIG | config))
    assert recipe_for(spec, 1).fuses_attention == fuses


def test_a_tied_pair_may_be_stored_as_the_head_and_the_config_may_ask_for_tuples(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma2"), tmp_path / "odd")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, folder / "model.safetensors")
    config_folder(folder, json.loads((folder / "config.json").read_text()) | {"return_dict": False})
    assert_served_right(tiny("gemma2"), Worker(folder), Worker(folder), count=4)


def test_kimis_own_model_type_is_served_as_the_class_that_it_names(tiny, tmp_path):
    config = json.loads((tiny("deepseek_v3") / "config.json").read_text()) | {"model_type": "kimi_k2"}
    assert read_supported_spec(config_folder(tmp_path, config)).config.model_type == "deepseek_v3"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"model_type": "roberta", "is_decoder": True},
            "would differ from transformers'",
        ),  # Positions start at 2.
        ({"model_type": "falcon", "alibi": True, "head_dim": None}, "mask|differ|attention takes"),
        ({"model_type": "bert"}, "neither causal nor a sliding window"),
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, "Mamba or convolution"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"]}, "not GPT2LMHeadModel"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "runs no code from a model's"),
    ],
)
def test_what_would_be_wrong_is_refused_without_weights(tmp_path, config, message):
    given = {key: value for key, value in (TINY_CONFIG | config).items() if value is not None}
    with pytest.raises(SetupError, match=message):
        size_worker(read_supported_spec(config_folder(tmp_path, given), task="generate"), 1, "float32")


def test_a_block_is_split_only_if_its_trial_passes(tmp_path):
    """BitNet normalises the whole width of its attention and of its MLP."""

    def blocks(model_type):
        config = TINY_CONFIG | {"model_type": model_type}
        return recipe_for(read_supported_spec(config_folder(tmp_path, config)), 2).blocks

    assert (blocks("granite"), blocks("bitnet")) == (("attention", "mlp"), ())
