"""`python with_auto_round.py MODEL FORMAT FOLDER WEIGHTS` writes a checkpoint to FOLDER, and the tool's own
dequantisation of it to the file WEIGHTS. FORMAT is the tool's `format/scheme`, and may end in `/asym`."""

import json
import sys
from pathlib import Path

import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round.utils.model_free_utils import _dequant_mxfp_tensors
from auto_round.utils.weight_handler import _dequant_fp8_linear_weight
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from with_compressed_tensors import dequantize_compressed, save_weights, widened_tensors

GROUP_SIZE = 64  # SmolLM2's widths are no multiples of the schemes' 128.
CALIBRATION = {"dataset": ["The quick brown fox jumps over the lazy dog. " * 4], "nsamples": 1, "seqlen": 32}


def write(source, folder, export, scheme, asymmetric=None):
    options = {"group_size": GROUP_SIZE, "sym": not asymmetric} if scheme.startswith("W") else {}
    options |= {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "batch_size": 1, **CALIBRATION}
    return Path(AutoRound(source, scheme=scheme, **options).quantize_and_save(folder, format=export)[1])


def dequantize(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    if config["quant_method"] == "compressed-tensors":
        return dequantize_compressed(folder)
    tensors = widened_tensors(folder)
    for name, tensor in list(tensors.items()):
        module, _, kind = name.rpartition(".")
        if kind == "qweight":
            parts = {part: tensors[f"{module}.{part}"] for part in ("qweight", "qzeros", "scales")}
            tensors[f"{module}.weight"] = integer_weight(config, **parts).T
        elif kind.startswith("weight_scale") and tensor.is_floating_point():
            tensors[f"{module}.weight"] = fp8_weight(config, tensors[f"{module}.weight"], tensors.pop(name))
    return _dequant_mxfp_tensors(tensors)


def integer_weight(config, qweight, qzeros, scales):
    packing, bits = config.get("packing_format", config["quant_method"]), config["bits"]
    if "awq" in packing:
        return dequantize_gemm(qweight, qzeros, scales, bits, GROUP_SIZE)
    inputs, module = len(scales) * GROUP_SIZE, qlinear_torch_zp if "gptq" in packing else qlinear_torch
    layer = module.QuantLinear(bits, GROUP_SIZE, inputs, scales.shape[1], bias=False)
    layer.qweight, layer.qzeros, layer.scales = qweight, qzeros, scales
    return layer(torch.eye(inputs))


def fp8_weight(config, codes, scales):
    """The tool always rounds this product to bfloat16, so it is asked for each factor alone.

    On a processor without bfloat16 it writes float32 scales, and each is the sum of three bfloat16 values.
    """

    def product(codes, scales):
        return _dequant_fp8_linear_weight(codes, scales, config.get("weight_block_size")).float()

    spread, rest = 0, scales
    for _ in range(3):
        part = rest.bfloat16()
        spread, rest = spread + product(torch.ones_like(codes), part), rest - part
    return product(codes, torch.ones_like(scales)) * spread


if __name__ == "__main__":
    source, name, folder, weights = sys.argv[1:]
    save_weights(dequantize(write(source, f"{folder}-export", *name.split("/")).rename(folder)), weights)
