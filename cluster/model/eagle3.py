"""An EAGLE-3 head's config, in the layout of `speculators` or in that of EAGLE and SpecForge."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cluster.errors import SetupError

SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, slots=True, kw_only=True)
class Eagle3Spec:
    """What a head has beside Llama's or Qwen3's layers. The switches have the names of the config."""

    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    usually_embeds: bool  # whether its layout usually stores an embedding
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool


def is_head(config: Mapping[str, object]) -> bool:
    named = "eagle" in str(config.get("architectures")).lower()
    return named or "speculators_model_type" in config or "draft_vocab_size" in config


def read_head(config: Mapping[str, Any], target_layers: int) -> tuple[dict[str, object], Eagle3Spec]:
    """Returns the config of the head's layers, with its own small vocabulary, and the rest."""
    named = "eagle3" in str(config.get("architectures")).lower()
    kind = config.get("speculators_model_type") or ("eagle3" if named or "draft_vocab_size" in config else "")
    if kind != "eagle3":
        raise SetupError(f"it is a head of the kind {kind or 'eagle'!r}, and Baton implements only EAGLE-3")
    layers = config.get("transformer_layer_config", config)
    if not isinstance(layers, dict) or layers.get("model_type", "llama") not in ("llama", "qwen3"):
        raise SetupError("Baton implements only EAGLE-3 heads whose layers are Llama's or Qwen3's")
    nested = config["eagle_config"] if isinstance(config.get("eagle_config"), dict) else {}
    taps = config.get(TAPS_KEY) or nested.get(TAPS_KEY) or [2, target_layers // 2, target_layers - 3]
    if not isinstance(taps, list) or any(type(layer) is not int for layer in taps):
        raise SetupError(f"{TAPS_KEY} must be a list of layers' numbers, not {taps!r}")
    if nested.get(TAPS_KEY):  # This layout names the layers whose outputs it reads.
        taps = [layer + 1 for layer in taps]
    if len(set(taps)) < len(taps) or not all(0 <= layer < target_layers for layer in taps):
        raise SetupError(f"it reads what enters layers {taps}, but the model has {target_layers} layers")
    own = {"vocab_size": config.get("draft_vocab_size") or layers.get("vocab_size"), "architectures": None}
    return {"model_type": "llama", **layers, **own}, Eagle3Spec(
        taps=tuple(taps),
        usually_embeds="transformer_layer_config" in config,
        **{name: bool(config.get(name)) for name in SWITCHES},
    )
