"""Each stored format and `--quantization`, against transformers on the dequantised weights."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from cluster.errors import SetupError
from cluster.model.sharding import shards_of
from cluster.model.spec import read_model_spec
from tests.support.checkpoints import reference_logits, tiny_checkpoint
from tests.support.quantized_checkpoints import (
    FORMATS,
    assert_weights_equal,
    loaded_weights,
    quantized_checkpoint,
)
from tests.support.runner_driver import make_batch, on_ranks, options, poisoned_runner, random_prompts
from workers.runner.model_runner import ModelRunner

[PROMPT] = random_prompts(12)
# As in SmolLM2, a row ends inside a block of 128, and so do the heads of the first of two ranks.
SHAPE = {"hidden_size": 192, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
SHAPE |= {"intermediate_size": 320, "num_hidden_layers": 1, "vocab_size": 264}
DOWN = "model.layers.0.mlp.down_proj"
each_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("plain"), "qwen3", attention_bias=True, **SHAPE)


@pytest.fixture(scope="module")
def written(plain, tmp_path_factory):
    return cache(lambda name: quantized_checkpoint(plain, tmp_path_factory.mktemp(name), name))


def logits_of(folder, group=None, **overrides):
    runner = poisoned_runner(folder, group, **overrides)
    return runner.logits(make_batch([(0, 0, PROMPT)], range(len(PROMPT)))).float()


def assert_same(logits, expected):
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)


def assert_near(logits, expected, share):
    assert (logits - expected).norm() < share * expected.norm()


@each_format
def test_every_rank_holds_its_slice_of_the_weights(written, name):
    folder, dequantized = written(name)
    for tp in (1, 2, 7):  # Seven ranks cut the MLP inside its groups.
        layers = loaded_weights(folder, tp)
        assert len(layers) == 4 * tp
        assert_weights_equal(layers, dequantized)


@each_format
def test_logits_match(written, name):
    folder, dequantized = written(name)
    expected = reference_logits(dequantized, PROMPT)
    assert_same(logits_of(folder), expected)
    assert_same(on_ranks(2, lambda group: logits_of(folder, group))[0], expected)
    assert_near(logits_of(folder, dtype="bfloat16"), expected, 0.05)


@each_format
def test_the_account_of_memory_is_what_is_loaded(written, name):
    folder, _ = written(name)
    spec = read_model_spec(folder)
    for projections, weight in loaded_weights(folder, 2):
        held = sum(each.nbytes for each in (weight.codes, weight.scales, weight.zeros) if each is not None)
        scheme = spec.scheme_of(projections[0].name)
        assert held == sum(scheme.weight_bytes(len(p.outputs.keep), p.inputs.keep) for p in projections)


@pytest.mark.parametrize("name", ["fp8-block", "w4a16", "awq", "mxfp4"])
def test_random_weights_can_stand_in_for_a_checkpoint(written, name):
    folder, _ = written(name)
    runner = ModelRunner(options(folder), random_spec=read_model_spec(folder))
    assert runner.logits(make_batch([(0, 0, PROMPT)])).std() > 0


def test_fused_projections_take_the_largest_of_their_input_scales(plain, written, tmp_path):
    folder, _ = quantized_checkpoint(plain, tmp_path, "modelopt")
    edit(folder, "model.layers.0.self_attn.k_proj.input_scale", lambda scale: 4 * scale)
    assert [weight.input_scale for _, weight in loaded_weights(folder)] == [0.25, 0.0625, 0.0625, 0.0625]
    assert {weight.input_scale for _, weight in loaded_weights(written("fp8-block")[0])} == {None}


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("w4a16", {"ignore": ["lm_head", "re:.*down_proj"]}),
        ("w8a8", {"ignore": ["lm_head", DOWN]}),
        ("fp8-block", {"modules_to_not_convert": ["down_proj", "mlp.gate"]}),
        ("fp8-tensor", {"ignored_layers": [DOWN]}),
        ("modelopt", {"exclude_modules": ["*.mlp.down*"]}),
        ("gptq", {"dynamic": {r"-:.*\.down_proj": {}}}),
        ("auto-round", {"extra_config": {DOWN: {"bits": 16}}}),
    ],
)
def test_modules_that_the_tool_left_alone_stay_wide(plain, tmp_path, name, declared):
    folder, dequantized = quantized_checkpoint(
        plain, tmp_path, name, lambda module: module.endswith("_proj") and module != DOWN, **declared
    )
    assert_same(logits_of(folder), reference_logits(dequantized, PROMPT))


@pytest.mark.parametrize(("name", "declared"), [("w4a16", {"ignore": []}), ("gptq", {"lm_head": True})])
def test_the_head_may_be_quantised(plain, tmp_path, name, declared):
    folder, dequantized = quantized_checkpoint(
        plain, tmp_path, name, lambda module: module.endswith(("_proj", "head")), **declared
    )
    assert_same(on_ranks(2, lambda group: logits_of(folder, group))[0], reference_logits(dequantized, PROMPT))


def edit(folder, name, change):
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    tensors[name] = change(tensors.get(name))
    save_file({key: each for key, each in tensors.items() if each is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq", "g_idx", lambda groups: groups.flip(0), "act-order"),
        ("w4a16", "weight_g_idx", lambda _: torch.arange(320).flip(0) // 64, "act-order"),
        ("w4a16", "weight_zero_point", lambda _: torch.full((24, 5), 0x78888888).int(), "has zero points"),
        ("w8a8", "weight_zero_point", lambda _: torch.ones(192, 1, dtype=torch.int8), "has zero points"),
        ("gptq-8bit", "qzeros", lambda zeros: zeros - 1, "is symmetric, but it has zero points"),
        ("awq", "scales", lambda scales: scales[1:], r"scales has shape \[9, 192\].*\[10, 192\]"),
        ("awq", "scales", lambda scales: scales * torch.inf, "scales has values that are not finite"),
        ("awq", "qzeros", lambda zeros: zeros.float(), "qzeros is torch.float32"),
        ("w4a16", "weight_scale", lambda scales: scales.int(), "weight_scale is torch.int32"),
        ("w8a8", "weight_scale", lambda scales: None, f"no tensor {DOWN}.weight_scale"),
        ("fp8-block", "weight", lambda codes: codes.bfloat16(), "weight is BF16.*F8_E4M3"),
        ("fp8-block", "weight", lambda codes: (codes.float() * torch.nan).to(codes.dtype), "not finite"),
        ("fp8-tensor", "input_scale", lambda scale: 0 * scale, "input_scale is a scale"),
        ("mxfp4", "weight_scales", lambda exponents: exponents | 255, "not finite"),
    ],
)
def test_a_tensor_that_contradicts_the_config_is_named(plain, tmp_path, name, part, change, message):
    folder, _ = quantized_checkpoint(plain, tmp_path, name)
    edit(folder, f"{DOWN}.{part}", change)
    with pytest.raises(SetupError, match=message):
        loaded_weights(folder)


@pytest.mark.parametrize(
    ("part", "tensor"),
    [
        ("weight_g_idx", torch.full((320,), -1, dtype=torch.int32)),
        ("weight_zero_point", torch.zeros(192, 5, dtype=torch.int8)),
        ("weight_zero_point", torch.full((24, 5), 0x88888888).int()),
    ],
)
def test_a_tensor_that_only_repeats_the_config_is_passed_over(plain, tmp_path, part, tensor):
    folder, dequantized = quantized_checkpoint(plain, tmp_path, "w4a16")
    edit(folder, f"{DOWN}.{part}", lambda _: tensor)
    assert_weights_equal(loaded_weights(folder), dequantized)


@pytest.mark.parametrize(
    ("name", "rounded"), [("w8a8", True), ("fp8-block", True), ("w8a16", False), ("auto-round-fp8", False)]
)
def test_activations_may_be_rounded_only_if_the_checkpoint_was_made_for_that(written, name, rounded):
    assert {weight.quantize_inputs for _, weight in loaded_weights(written(name)[0])} == {rounded}


def test_fused_projections_must_be_quantised_alike(plain, tmp_path):
    folder, _ = quantized_checkpoint(plain, tmp_path, "w4a16", ignore=["lm_head", "re:.*k_proj"])
    with pytest.raises(SetupError, match=r"q_proj.*k_proj.*v_proj in different ways"):
        loaded_weights(folder)


@pytest.mark.parametrize(("code", "error"), [("fp8", 0.03), ("int8", 0.007), ("int4", 0.09)])
def test_quantising_on_load_gives_the_same_weights_at_any_tp(plain, tmp_path, code, error):
    tensors = load_file(plain / "model.safetensors")
    for projections, weight in loaded_weights(plain, 1, code):
        parts = weight.dequantize().split([each.outputs.size for each in projections])
        for projection, part in zip(projections, parts, strict=True):
            assert_near(part, tensors[projection.weight.name], error)
            tensors[projection.weight.name] = part.clone()
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((plain / "config.json").read_text())
    for tp in (2, 7):
        assert_weights_equal(loaded_weights(plain, tp, code), tmp_path)
    assert_same(logits_of(plain, quantization=code), reference_logits(tmp_path, PROMPT))


def test_the_shape_has_slices_that_cut_blocks(written):
    first, _ = shards_of(read_model_spec(written("fp8-block")[0]), 2)
    assert len(first.heads) * SHAPE["head_dim"] % 128
    assert {weight.group_size for _, weight in loaded_weights(written("fp8-block")[0], 2)} == {64, 128}
