"""`python with_llmcompressor.py MODEL FORMAT FOLDER WEIGHTS` writes a checkpoint to FOLDER, and the tool's
own dequantisation of it to the file WEIGHTS. FORMAT is one of the tool's preset schemes."""

import sys
from pathlib import Path

from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer
from with_compressed_tensors import dequantize_compressed, save_weights

GROUP_SIZE = 64  # SmolLM2's widths are no multiples of the presets' 128.
CALIBRATION = ["The quick brown fox jumps over the lazy dog.", "def add(a, b):\n    return a + b"]


def write(source, preset, folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    scheme, calibration, kv_cache = preset_name_to_scheme(preset, ["Linear"]), {}, None
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = GROUP_SIZE
    if scheme.input_activations and scheme.input_activations.dynamic is not True:
        dataset = Dataset.from_dict(dict(tokenizer(CALIBRATION)))
        calibration = {"dataset": dataset, "num_calibration_samples": len(dataset), "pipeline": "basic"}
        kv_cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    recipe = QuantizationModifier(
        config_groups={"group_0": scheme}, ignore=["lm_head"], kv_cache_scheme=kv_cache
    )
    oneshot(model=model, processor=tokenizer, recipe=recipe, **calibration)
    model.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    source, preset, folder, weights = sys.argv[1:]
    write(source, preset, folder)
    save_weights(dequantize_compressed(Path(folder)), weights)
