"""The model families that have a file of their own. The transformers back end serves all others."""

from collections.abc import Callable, Mapping

from cluster.model.spec import Unsupported, unsupported
from workers.layers.context import BuildContext
from workers.models.interface import Model
from workers.models.llama import Llama
from workers.models.mistral import Mistral
from workers.models.qwen2 import Qwen2
from workers.models.qwen3 import Qwen3

# The key is the `model_type` in config.json.
FAMILIES: dict[str, Callable[[BuildContext], Model]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


def check_supported(config: Mapping[str, object]) -> None:
    """Refuses a config.json that is not a causal language model of one of the families."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise unsupported("model_type", model_type, ", ".join(FAMILIES))
    # A classifier, or a model with code of its own, may have the same model_type.
    causal_class = f"{model_type.title().replace('_', '')}ForCausalLM"
    classes = config.get("architectures") or [causal_class]
    if not isinstance(classes, list) or causal_class.lower() not in [str(name).lower() for name in classes]:
        raise unsupported("architectures", classes, causal_class)
    if config.get("is_causal") is False:
        raise unsupported("is_causal", False, "causal attention")
    if config.get("per_layer_config"):
        raise Unsupported(
            "per_layer_config in config.json is not supported; Baton implements layers of one shape"
        )
