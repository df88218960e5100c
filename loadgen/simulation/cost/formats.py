"""The types that a model's weights and KV are stored in, from its config and the user's flags."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cluster.errors import SetupError
from cluster.model.json_files import read_json_object

QUANTIZATIONS = ("fp8", "int8", "int4")
KV_CACHE_DTYPES = ("auto", "fp8")


@dataclass(frozen=True, slots=True)
class WeightFormat:
    name: str
    item_bytes: float  # with a group's scale, if the format has groups
    product: str  # the type that the card multiplies in


FORMATS = {
    weights.name: weights
    for weights in (
        WeightFormat("float32", 4, "float32"),
        WeightFormat("bfloat16", 2, "bfloat16"),
        WeightFormat("float16", 2, "float16"),
        WeightFormat("fp8", 1, "fp8"),
        WeightFormat("int8", 1, "int8"),
        WeightFormat("w8a16", 1 + 2 / 128, "bfloat16"),
        WeightFormat("int4", 0.5 + 2.5 / 128, "bfloat16"),
        WeightFormat("mxfp4", 0.5 + 1 / 32, "bfloat16"),
        WeightFormat("nvfp4", 0.5 + 1 / 16, "bfloat16"),
    )
}


def read_formats(
    folder: Path, config: Mapping[str, Any], quantization: str | None, kv_cache_dtype: str
) -> tuple[str | None, bool]:
    """The name of the quantised weight format, if there is one, and whether KV is kept in FP8."""
    if quantization not in (None, *QUANTIZATIONS):
        raise SetupError(f"--quantization must be one of {', '.join(QUANTIZATIONS)}, not {quantization!r}")
    if kv_cache_dtype not in KV_CACHE_DTYPES:
        raise SetupError(f"--kv-cache-dtype must be auto or fp8, not {kv_cache_dtype!r}")
    declared: Any = config.get("quantization_config")
    if not declared and (beside := folder / "hf_quant_config.json").is_file():
        declared = read_json_object(beside).get("quantization")
    if not declared:
        return quantization, kv_cache_dtype == "fp8"
    try:
        stored = _declared_format(declared)
    except (AttributeError, LookupError, TypeError, ValueError):
        method = isinstance(declared, dict) and (declared.get("quant_method") or declared.get("quant_algo"))
        raise SetupError(
            f"the cost model does not know this checkpoint's quantisation ({method or 'unnamed'}); "
            "give the 16-bit model with --quantization instead"
        ) from None
    if quantization not in (None, stored):
        raise SetupError(f"the checkpoint is already in {stored}, so drop --quantization {quantization}")
    fp8_kv = declared.get("kv_cache_quant_algo") == "FP8" or bool(declared.get("kv_cache_scheme"))
    return stored, fp8_kv or kv_cache_dtype == "fp8"


def _declared_format(declared: Mapping[str, Any]) -> str:
    if algorithm := declared.get("quant_algo"):  # ModelOpt's spelling
        names = {"FP8": "fp8", "INT8": "int8", "W8A8": "int8", "INT4": "int4", "W4A16": "int4"}
        return (names | {"NVFP4": "nvfp4"})[algorithm.split("_")[0]]
    method = declared["quant_method"]
    if method in ("gptq", "awq"):
        return {4: "int4", 8: "w8a16"}[declared["bits"]]
    if method == "compressed-tensors":
        (group,) = declared["config_groups"].values()
        name = f"{group['weights']['type']}{group['weights']['num_bits']}"
        eight_bit_integers = "int8" if group.get("input_activations") else "w8a16"
        return {"float8": "fp8", "float4": "nvfp4", "int8": eight_bit_integers, "int4": "int4"}[name]
    return {"fp8": "fp8", "fbgemm_fp8": "fp8", "mxfp4": "mxfp4"}[method]
