"""Tiny checkpoints in each quantised format, written from the formats' definitions with random codes."""

import json
import shutil
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file

from cluster.model.sharding import shards_of
from workers.kernels.reference import ReferenceKernels
from workers.layers.context import BuildContext
from workers.layers.weights import Checkpoint, WeightReader
from workers.models.loader import read_supported_spec
from workers.models.registry import FAMILIES

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]  # the column in each nibble of an int32
TENSOR, ROW = (1 << 20, 1 << 20), (1, 1 << 20)


@dataclass(frozen=True)
class Format:
    config: dict
    store: object  # gives a module's tensors from its values, scales and zero points
    code: str
    block: tuple[int, int]  # the outputs and inputs that share a scale
    scale_dtype: torch.dtype = torch.float32
    zero_points: bool = False
    extras: dict = field(default_factory=dict)


def packed(codes, bits, dtype=torch.int32):
    """Unsigned codes along the last axis, with the first in the lowest bits."""
    count = 8 * dtype.itemsize // bits
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (codes << bits * torch.arange(count)).sum(-1).to(dtype)


def unpacked(scale_name="weight_scale"):
    def store(codes, scales, zeros):
        return {"weight": codes, scale_name: scales.squeeze() if scales.numel() == 1 else scales}

    return store


def pack_quantized(bits):
    def store(codes, scales, zeros):
        tensors = {"weight_packed": packed(codes.int() + 2 ** (bits - 1), bits), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor(codes.shape)
        return tensors | ({"weight_zero_point": packed(zeros.T + 8, bits).T} if zeros.any() else {})

    return store


def gptq(bits, version=1):
    def store(codes, scales, zeros):
        middle, inputs = 2 ** (bits - 1), codes.shape[1]
        ones = packed(torch.ones_like(zeros.T), bits) if version == 1 else 0
        return {
            "qweight": packed(codes.int() + middle, bits).T,
            "qzeros": packed(zeros.T + middle, bits) - ones,
            "scales": scales.T,
            "g_idx": torch.arange(inputs, dtype=torch.int32) // (inputs // scales.shape[1]),
        }

    return store


def awq(codes, scales, zeros):
    qweight, qzeros = (
        packed((each.T + 8).unflatten(1, (-1, 8))[:, :, AWQ_COLUMNS].flatten(1), 4) for each in (codes, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}


def exponents(scales):
    return (scales.log2() + 127).to(torch.uint8)


def mxfp4_blocks(codes, scales, zeros):
    blocks = packed(codes, 4, torch.uint8).unflatten(1, (-1, 16))
    return {"weight_blocks": blocks, "weight_scales": exponents(scales)}


def mxfp4_packed(codes, scales, zeros):
    return {"weight_packed": packed(codes, 4, torch.uint8), "weight_scale": exponents(scales)}


def compressed(stored_as, kind, bits, strategy, inputs=None, **weights):
    """`inputs` is "static" or "dynamic" if activations are quantised too."""
    numbers = {"type": kind, "num_bits": bits, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": numbers | {"strategy": strategy} | weights,
        "input_activations": inputs and numbers | {"dynamic": inputs == "dynamic"},
    }
    config = {"quant_method": "compressed-tensors", "format": stored_as, "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": group}}


def gptq_config(bits=4, group_size=32, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": True} | more


STATIC = {"input_scale": torch.tensor(0.0625)}
HALF = {"scale_dtype": torch.float16}
WITH_ZEROS = HALF | {"zero_points": True}
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FORMATS = {
    "fp8-tensor": Format(
        FP8_CONFIG | {"activation_scheme": "static"}, unpacked(), "fp8", TENSOR, extras=STATIC
    ),
    "fp8-block": Format(
        FP8_CONFIG | {"weight_block_size": [128, 128]}, unpacked("weight_scale_inv"), "fp8", (128, 128)
    ),
    "fbgemm": Format({"quant_method": "fbgemm_fp8"}, unpacked(), "fp8", ROW),
    "modelopt": Format({"quant_algo": "FP8"}, unpacked(), "fp8", TENSOR, extras=STATIC),
    "compressed-fp8-tensor": Format(
        compressed("float-quantized", "float", 8, "tensor", "static"),
        *(unpacked(), "fp8", TENSOR, torch.bfloat16),
        extras=STATIC,
    ),
    "compressed-fp8-channel": Format(
        compressed("float-quantized", "float", 8, "channel", "dynamic"), unpacked(), "fp8", ROW
    ),
    "compressed-fp8-block": Format(
        compressed("float-quantized", "float", 8, "block", "dynamic", block_structure=[128, 128]),
        *(unpacked(), "fp8", (128, 128), torch.bfloat16),
    ),
    "w8a8": Format(compressed("int-quantized", "int", 8, "channel", "dynamic"), unpacked(), "int8", ROW),
    "w8a16": Format(compressed("pack-quantized", "int", 8, "channel"), pack_quantized(8), "int8", ROW),
    "w4a16": Format(
        compressed("pack-quantized", "int", 4, "group", group_size=64), pack_quantized(4), "int4", (1, 64)
    ),
    "w4a16-asymmetric": Format(
        compressed("pack-quantized", "int", 4, "group", group_size=32, symmetric=False),
        *(pack_quantized(4), "int4", (1, 32)),
        zero_points=True,
    ),
    "gptq": Format(gptq_config(sym=False), gptq(4), "int4", (1, 32), **WITH_ZEROS),
    "gptq-rows": Format(gptq_config(4, -1, desc_act=True), gptq(4), "int4", ROW, **HALF),
    "gptq-8bit": Format(gptq_config(8, 64), gptq(8), "int8", (1, 64), **HALF),
    "gptq-v2": Format(
        gptq_config(sym=False, checkpoint_format="gptq_v2"), gptq(4, 2), "int4", (1, 32), **WITH_ZEROS
    ),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 32}, awq, "int4", (1, 32), **WITH_ZEROS),
    "auto-round": Format(
        gptq_config(quant_method="auto-round", packing_format="auto_round:auto_gptq"),
        *(gptq(4), "int4", (1, 32)),
        **HALF,
    ),
    "auto-round-fp8": Format(
        {"quant_method": "auto-round", "bits": 8, "data_type": "fp", "group_size": -1}, unpacked(), "fp8", ROW
    ),
    "mxfp4": Format({"quant_method": "mxfp4"}, mxfp4_blocks, "fp4", (1, 32)),
    "compressed-mxfp4": Format(
        compressed("mxfp4-pack-quantized", "float", 4, "group", group_size=32), mxfp4_packed, "fp4", (1, 32)
    ),
}


def random_module(stored, shape, generator):
    """A module's tensors, and the weight that they stand for."""
    grid = [-(-size // side) for size, side in zip(shape, stored.block, strict=True)]
    zeros = torch.randint(-8, 8, grid, generator=generator) * stored.zero_points
    if stored.code == "fp8":
        values = codes = (64 * torch.randn(shape, generator=generator)).to(torch.float8_e4m3fn)
    elif stored.code == "fp4":
        codes = torch.randint(16, shape, generator=generator)
        values = torch.cat([E2M1, -E2M1])[codes]
    else:
        reach = 128 if stored.code == "int8" else 8
        values = codes = torch.randint(-reach, reach, shape, generator=generator, dtype=torch.int8)
    scales = (0.5 + torch.rand(grid, generator=generator)) / values.float().std() / shape[1] ** 0.5
    scales = scales.log2().round().exp2() if stored.code == "fp4" else scales.to(stored.scale_dtype)
    rows, columns = (torch.arange(size) // side for size, side in zip(shape, stored.block, strict=True))
    weight = (values.float() - zeros[rows][:, columns]) * scales.float()[rows][:, columns]
    return stored.store(codes, scales, zeros) | stored.extras, weight


def quantized_checkpoint(plain, folder, name, quantizes=lambda module: module.endswith("_proj"), **declared):
    """Returns the checkpoint, and one of its dequantised weights. `declared` changes the format's config."""
    stored, generator = FORMATS[name], torch.Generator().manual_seed(0)
    wide = load_file(plain / "model.safetensors")
    narrow = dict(wide)
    for key in sorted(wide):
        if key.endswith(".weight") and quantizes(module := key.removesuffix(".weight")):
            parts, wide[key] = random_module(stored, narrow.pop(key).shape, generator)
            narrow |= {f"{module}.{part}": each.contiguous().clone() for part, each in parts.items()}
    folders = folder / "quantized", folder / "dequantized"
    for copy, tensors in zip(folders, (narrow, wide), strict=True):
        shutil.copytree(plain, copy, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, copy / "model.safetensors")
    declare(folders[0], stored.config | declared)
    return folders


def declare(folder, quantization):
    if "quant_algo" in quantization:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def loaded_weights(folder, tp=1, quantization=None):
    """Every rank's quantised layers as the kernels get them: pairs of their projections and their weight."""
    spec, layers = read_supported_spec(folder, quantization), []

    class Keeping(ReferenceKernels):
        def quantized_linear(self, weight, bias, dtype, *, gated):
            return weight

    class Watching(BuildContext):
        def linear(self, *projections, gated=False):
            layer = super().linear(*projections, gated=gated)
            if not callable(layer):
                layers.append((projections, layer))
            return layer

    reader = WeightReader(Checkpoint(folder), torch.float32, torch.device("cpu"))
    for shard in shards_of(spec, tp):
        FAMILIES[spec.config.model_type](
            Watching(spec=spec, shard=shard, group=None, kernels=Keeping(), reader=reader, max_positions=2)
        )
    return layers


def assert_weights_equal(layers, dequantized):
    expected = load_file(dequantized / "model.safetensors")
    for projections, weight in layers:
        slices = [
            expected[each.weight.name][tuple(slice(keep.start, keep.stop) for keep in each.weight.kept)]
            for each in projections
        ]
        assert torch.equal(weight.dequantize(), torch.cat(slices)), projections[0].name
