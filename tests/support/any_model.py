"""A tiny random checkpoint of any causal model that transformers has."""

from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tests.support.checkpoints import EOS_ID, byte_tokenizer, forget_references

LAYERS, WINDOW = 4, 19
VISION_LANGUAGE = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "mistral3", "llava", "kimi_k25")
MODEL_TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VISION_LANGUAGE})
MOST_PARAMETERS = 30_000_000

# Families have many names for one size. Each that a config has is set.
SIZES = {
    259: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embed_dim word_embed_proj_dim embedding_size out_hidden_size",
    96: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff "
    "dense_intermediate_size intermediate_size_mlp prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank global_head_dim",
    16: "head_dim v_head_dim qk_nope_head_dim swa_head_dim hidden_size_per_layer_input linear_value_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim "
    "linear_key_head_dim linear_num_value_heads",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "linear_num_key_heads",
    2: "num_key_value_heads num_experts_per_tok top_k_experts moe_k moe_topk n_group max_window_layers",
    1: "first_k_dense_replace topk_group num_dense_layers",
    WINDOW: "sliding_window window_size",
    512: "max_position_embeddings n_positions max_target_positions",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
SETTINGS = {name: size for size, names in SIZES.items() for name in names.split()}
SETTINGS |= {"is_decoder": True, "use_sliding_window": True, "bos_token_id": 1, "eos_token_id": EOS_ID}
SETTINGS |= {"pad_token_id": 0, "decoder_start_token_id": 1}
DERIVED = ("per_layer_config", "qk_head_dim", "kv_sharing_modes")
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
OVERRIDES = {
    "gemma4": {"enable_moe_block": True, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": MROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    # The published models have layers that the default configs lack.
    "minimax_m3_vl_text": {"layer_types": ["minimax_m3_sparse", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "youtu": {"pad_token_id": None},  # transformers would zero that token's embedding as it loads.
    "qwen2_vl": {"rope_parameters": MROPE},
    "qwen2_5_vl": {"rope_parameters": MROPE},
}


def any_checkpoint(folder, model_type, *, seed=0, gain=1.5, **overrides) -> Path:
    """Raises if the family's config cannot be made small. At the usual `gain`, small errors grow fast."""
    kind = transformers.CONFIG_MAPPING[model_type]
    given = _shrunk(kind().to_dict(), OVERRIDES.get(model_type, {}) | overrides)
    config = kind(**given)
    names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if "text_config" in given and model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        names = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    build = getattr(transformers, names[model_type])._from_config
    with torch.device("meta"):
        if (count := build(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    model = build(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(_lively(name, torch.randn(tensor.shape, generator=generator), gain))
    model.generation_config = transformers.GenerationConfig(eos_token_id=EOS_ID)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    forget_references()
    return Path(folder)


def _shrunk(config, overrides):
    layers = next((config[key] for key in SIZES[LAYERS].split() if config.get(key)), None)
    small = {key: SETTINGS.get(key, value) for key, value in config.items() if key not in DERIVED}
    for key, value in config.items():
        if isinstance(value, list) and len(value) == layers:  # Every kind of layer must stay.
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            small[key] = [SETTINGS.get(key, kinds[index % len(kinds)]) for index in range(LAYERS)]
        elif key.endswith("_config") and isinstance(value, dict) and key not in DERIVED:
            small[key] = _shrunk(value, overrides if key == "text_config" else {})
    if "kv_lora_rank" in small:
        small |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in small else {})
    return small if "text_config" in small else small | overrides


def _lively(name, noise, gain):
    """With transformers' own initial values, attention is flat and a mistake in it would not show."""
    if name.endswith("bias"):
        return 0.2 * noise
    if noise.dim() < 2 and not any(part.isdigit() for part in name.split(".")):
        return noise  # Mixed signs in the last norm keep a tied head from echoing its input.
    if noise.dim() < 2:
        return 1 + 0.3 * noise if "A_log" not in name else noise - 2
    return gain * noise / noise.shape[-1] ** 0.5
