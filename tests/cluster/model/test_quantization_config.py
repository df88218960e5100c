"""What a checkpoint's config says about its quantisation, and what is refused before a weight is read."""

import pytest

from cluster.errors import SetupError
from cluster.model.hub import fetch_model
from cluster.model.sharding import shards_of
from cluster.model.spec import spec_from_config
from tests.support.checkpoints import LLAMA_70B, QWEN_72B, config_folder
from tests.support.quantized_checkpoints import FORMATS, compressed, declare, gptq_config
from workers.models.loader import read_supported_spec

SMOLLM2 = {"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3}


def int4(**weights):
    return compressed("pack-quantized", "int", 4, "group", **{"group_size": 128} | weights)


def int4_of(target):
    declared = int4()
    declared["config_groups"]["group_0"]["targets"].append(target)
    return declared


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        (gptq_config(desc_act=True), "act-order"),
        (int4(actorder="group"), "act-order"),
        (int4(actorder="GROUP"), "act-order"),
        (int4_of("Embedding"), "a quantised embedding"),
        (int4_of("re:.*embed_tokens"), "a quantised embedding"),
        ({"quant_method": "fp8", "fmt": "e4m3fnuz"}, "e4m3fnuz"),
        (gptq_config(bits="4"), "bits is '4'"),
        ({"quant_method": "fp8", "ignored_layers": ["*.mlp.*"]}, r"\*\.mlp\.\*.* is no regular expression"),
        (compressed("nvfp4-pack-quantized", "float", 4, "tensor_group", group_size=16), "NVFP4"),
        ({"quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "nv_fp"}, "NVFP4"),
        ({"quant_algo": "W4A16_AWQ"}, "ModelOpt's W4A16_AWQ"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        (gptq_config(bits=3), "3-bit"),
        (gptq_config(bits=8, sym=False), "zero points on 8-bit"),
        (gptq_config(checkpoint_format="marlin"), "marlin"),
        (int4() | {"transform_config": {"config_groups": {"v": {}}}}, "rotations"),
        (int4() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (int4() | {"ignore": ["re:("]}, "cannot read"),
        (gptq_config(group_size="128"), "group_size is '128'"),
        ({"quant_method": "gptq"}, "lacks 'bits'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "a block is"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, declared, named):
    declare(config_folder(tmp_path, LLAMA_70B), declared)
    with pytest.raises(SetupError, match=f"{named}.*--quantization"):
        read_supported_spec(tmp_path)


@pytest.mark.parametrize(
    "declared", [int4(actorder="weight"), gptq_config(desc_act=True, static_groups=True)]
)
def test_an_order_that_leaves_groups_in_place_is_served(tmp_path, declared):
    declare(config_folder(tmp_path, LLAMA_70B), declared)
    assert read_supported_spec(tmp_path).scheme_of("model.layers.0.mlp.up_proj").code == "int4"


@pytest.mark.parametrize("declared", [[], "fp8"])
def test_a_config_of_the_wrong_type_is_named(declared):
    with pytest.raises(SetupError, match=r"quantization_config \(it is no JSON object"):
        spec_from_config(LLAMA_70B | {"quantization_config": declared})


@pytest.mark.parametrize(
    "declared",
    [
        {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
    ],
)
def test_a_checkpoint_with_only_kv_scales_is_not_quantised(declared):
    assert spec_from_config(LLAMA_70B | {"quantization_config": declared}).quantization is None


def test_gptq_may_be_declared_in_a_file_of_its_own(tmp_path):
    (config_folder(tmp_path, LLAMA_70B) / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}')
    assert read_supported_spec(tmp_path).quantization_name == "gptq int4-g64"


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-q4_0.gguf").write_bytes(b"GGUF")
    for model in (tmp_path, tmp_path / "model-q4_0.gguf"):
        with pytest.raises(SetupError, match=r"GGUF.*--quantization"):
            fetch_model(str(model), weights=False)


def test_the_flag_may_repeat_a_checkpoints_format_but_not_change_it():
    config = LLAMA_70B | {"quantization_config": FORMATS["awq"].config}
    assert spec_from_config(config, "int4") == spec_from_config(config)
    with pytest.raises(SetupError, match="already in awq int4-g32, so drop --quantization fp8"):
        spec_from_config(config, "fp8")


@pytest.mark.parametrize(("config", "group"), [(SMOLLM2, 64), (LLAMA_70B, 128), (QWEN_72B, 128)])
def test_slices_end_on_the_borders_of_groups(config, group):
    spec = spec_from_config(config | {"quantization_config": gptq_config(4, group)})
    scheme = spec.scheme_of("model.layers.0.mlp.down_proj")
    for tp in range(1, 9):
        for shard in shards_of(spec, tp):
            heads = range(shard.heads.start * spec.head_dim, shard.heads.stop * spec.head_dim)
            assert scheme.group_within(shard.mlp) == scheme.group_within(heads) == group
