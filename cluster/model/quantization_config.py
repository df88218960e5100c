"""Reads a checkpoint's `quantization_config`, in the spelling of each tool that writes one."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cluster.errors import SetupError
from cluster.model.quantization import ANY_MODULE, HEAD, Code, Layout, QuantizationSpec, Rule, WeightScheme

Config = Mapping[str, Any]

NEXT_STEP = "use an FP8, W8A8, W4A16, GPTQ or AWQ checkpoint, or the 16-bit model with --quantization"
ACT_ORDER = "groups in activation order (act-order)"
EMBEDDING_NAMES = "Embedding", "model.embed_tokens"  # its class and its module
MX_GROUP = 32
MXFP4 = WeightScheme(layout="packed", code="fp4", group_size=MX_GROUP, scale_dtype="bfloat16")
MXFP8 = replace(MXFP4, layout="unpacked", code="fp8")
NVFP4 = replace(MXFP4, group_size=16, scale_dtype="float8_e4m3fn", unserved="NVFP4")
FP8 = WeightScheme(layout="unpacked", code="fp8", quantized_inputs=True)


def read_quantization(declared: object, model_dtype: str, *, on_gpu: bool) -> QuantizationSpec | None:
    """None if no weight is quantised. `model_dtype` is the type of the checkpoint's unquantised tensors."""
    if declared is None or declared == {}:
        return None
    try:
        if not isinstance(declared, Mapping):
            raise TypeError("it is no JSON object")
        method = "modelopt" if declared.get("quant_algo") else str(declared["quant_method"]).lower()
        if method not in METHODS:
            raise refusal(f"quant_method {method!r}")
        if declared.get("transform_config") or declared.get("rotation_config"):
            raise refusal("rotations of the activations (transform_config or rotation_config)")
        rules = tuple(METHODS[method]({**declared, "model_dtype": model_dtype}))
        for pattern, _ in rules:
            re.compile(pattern)
    except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        if isinstance(error, re.error):
            problem = f"{error.pattern!r} is no regular expression"
        raise SetupError(
            f"cannot read the checkpoint's quantization_config ({problem}): {NEXT_STEP}"
        ) from None
    rules = tuple((modules, each and replace(each, on_gpu=on_gpu)) for modules, each in rules)
    return QuantizationSpec(method, rules) if any(scheme for _, scheme in rules) else None


def refusal(what: str) -> SetupError:
    return SetupError(f"the checkpoint is quantised with {what}, which Baton cannot serve: {NEXT_STEP}")


def _fp8(config: Config) -> Iterator[Rule]:
    if not (config.get("fmt") or "e4m3").endswith(("e4m3", "e4m3fn")):
        raise refusal(f"FP8 as {config['fmt']}")
    scheme = replace(FP8, block_rows=0, static_inputs=config.get("activation_scheme") == "static")
    yield from _not_converted(config)
    yield ANY_MODULE, _in_blocks(scheme, config.get("weight_block_size"))


def _fbgemm_fp8(config: Config) -> Iterator[Rule]:
    yield from _not_converted(config)
    yield ANY_MODULE, FP8


def _mxfp4(config: Config) -> Iterator[Rule]:
    yield from _not_converted(config)
    yield ANY_MODULE, replace(MXFP4, layout="mxfp4")


def _modelopt(config: Config) -> Iterator[Rule]:
    """Its other algorithms scale a layer's inputs by further tensors, which Baton does not read."""
    if not (algorithm := config["quant_algo"]):  # Only the KV cache is quantised.
        return
    unserved = f"ModelOpt's {algorithm}"
    schemes = {
        "FP8": replace(FP8, block_rows=0, static_inputs=True),
        "FP8_PER_CHANNEL_PER_TOKEN": FP8,
        "FP8_PB_WO": _in_blocks(replace(FP8, quantized_inputs=False), (128, 128)),
        "NVFP4": NVFP4,
        "W8A8_SQ_PER_CHANNEL": replace(FP8, code="int8", unserved=unserved),
        "W4A16_AWQ": replace(_integers("packed", 4, 128, symmetric=True), unserved=unserved),
    }
    if algorithm not in schemes:
        raise refusal(unserved)
    yield HEAD, None
    for glob in config.get("exclude_modules") or config.get("ignore") or ():
        yield f"{fnmatch.translate(glob)}|{_within(re.escape(glob))}", None
    yield ANY_MODULE, schemes[algorithm]


def _gptq(config: Config) -> Iterator[Rule]:
    def scheme(config: Config) -> WeightScheme:
        stored_as = config.get("checkpoint_format") or config.get("format") or "gptq"
        if stored_as not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
            raise refusal(f"GPTQ repacked as {'marlin' if stored_as == 'gptq' else stored_as}")
        layout: Layout = "gptq" if stored_as == "gptq" else "gptq_v2"
        found = _integers(layout, config["bits"], config.get("group_size", 128), config.get("sym", True))
        reordered = config.get("desc_act") and found.group_size and not config.get("static_groups")
        return replace(found, unserved=ACT_ORDER) if reordered else found

    if not config.get("lm_head"):
        yield HEAD, None
    for key, changes in (config.get("dynamic") or {}).items():
        yield (
            f"(?:{re.sub('^[-+]:', '', key)}).*",
            None if key.startswith("-:") else scheme({**config, **changes}),
        )
    listed = [_within(name) for names in config.get("modules_in_block_to_quantize") or () for name in names]
    yield "|".join([*listed, HEAD]) if listed else ANY_MODULE, scheme(config)


def _awq(config: Config) -> Iterator[Rule]:
    if (version := str(config.get("version") or "gemm").lower()) != "gemm":
        raise refusal(f"AWQ packed as {version}")
    symmetric = not config.get("zero_point", True)
    yield from _not_converted(config)
    yield ANY_MODULE, _integers("awq", config.get("bits", 4), config.get("group_size", 128), symmetric)


def _auto_round(config: Config) -> Iterator[Rule]:
    def scheme(config: Config) -> WeightScheme | None:
        bits, kind = config["bits"], config.get("data_type") or "int"
        packing, narrow_inputs = config.get("packing_format") or "", (config.get("act_bits") or 16) < 16
        if bits >= 16:
            return None
        if kind.startswith("nv_fp"):
            return NVFP4
        if kind.startswith("mx_fp") and bits in (4, 8):
            return MXFP4 if bits == 4 else MXFP8
        if kind in ("fp", "fp8") and bits == 8:
            static = narrow_inputs and not config.get("act_dynamic", True)
            fp8 = replace(FP8, quantized_inputs=narrow_inputs, static_inputs=static)
            group = config["group_size"]  # 0 is the whole tensor, and -1 is a row.
            if isinstance(group, list):
                return _in_blocks(fp8, group)
            if group in (0, -1):
                return replace(fp8, block_rows=-group)
        if kind != "int" or "mlx" in packing or narrow_inputs:
            raise refusal(f"auto-round's {packing} in {bits}-bit {kind}")
        layout: Layout = "awq" if "awq" in packing else "gptq" if "auto_gptq" in packing else "gptq_v2"
        return _integers(layout, bits, config["group_size"], config.get("sym", True))

    for name, changes in (config.get("extra_config") or {}).items():
        yield _within(name), scheme({**config, **changes})
    yield HEAD, None
    blocks = config.get("block_name_to_quantize") or [ANY_MODULE]
    for block in blocks.split(",") if isinstance(blocks, str) else blocks:
        yield _within(block.strip()), scheme(config)


def _compressed_tensors(config: Config) -> Iterator[Rule]:
    def pattern(target: str) -> str:
        return f"(?:{target[3:]}).*" if target.startswith("re:") else re.escape(target)

    def names_embedding(patterns: Iterable[str]) -> bool:
        return any(re.fullmatch(modules, name) for modules in patterns for name in EMBEDDING_NAMES)

    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise refusal(f"sparse storage ({sparsity})")
    ignored = [pattern(name) for name in config.get("ignore") or ()]
    yield from ((modules, None) for modules in ignored)
    targets = {
        target: _compressed_scheme(group, group.get("format") or config.get("format"), config["model_dtype"])
        for group in (config.get("config_groups") or {}).values()
        for target in group.get("targets", ["Linear"])
    }
    if names_embedding(map(pattern, filter(targets.get, targets))) and not names_embedding(ignored):
        raise refusal("a quantised embedding")
    # A name wins over a regular expression, and that over the class.
    for target in sorted(targets, key=lambda target: (target == "Linear", target.startswith("re:"), target)):
        yield ANY_MODULE if target == "Linear" else pattern(target), targets[target]


def _compressed_scheme(group: Config, stored_as: str | None, model_dtype: str) -> WeightScheme | None:
    weights, inputs = group.get("weights"), group.get("input_activations") or {}
    if not weights:
        return None
    if stored_as in ("dense", "marlin-24"):
        raise refusal(f"compressed-tensors in the format {stored_as!r}")
    bits, group_size = weights["num_bits"], weights.get("group_size") or -1
    floats = weights["type"] == "float"
    layout: Layout = "packed" if stored_as == "pack-quantized" else "unpacked"
    if floats and bits == 4:
        return MXFP4 if group_size == MX_GROUP and weights.get("strategy") != "tensor_group" else NVFP4
    if floats and (bits != 8 or not weights.get("symmetric", True)):
        raise refusal(f"{bits}-bit floats" if bits != 8 else "FP8 with zero points")
    scheme = _integers(layout, bits, group_size, weights.get("symmetric", True), model_dtype)
    if floats:
        scheme = MXFP8 if stored_as == "mxfp8-quantized" else replace(scheme, code="fp8")
    if weights.get("strategy") == "tensor":
        scheme = replace(scheme, block_rows=0)
    narrow_inputs = inputs.get("num_bits") == 8
    reordered = str(weights.get("actorder")).lower() in ("group", "dynamic", "true")
    return replace(
        _in_blocks(scheme, weights.get("block_structure")),
        quantized_inputs=narrow_inputs,
        static_inputs=narrow_inputs and not inputs.get("dynamic") and inputs.get("symmetric", True),
        unserved=ACT_ORDER if reordered else scheme.unserved,
    )


def _integers(
    layout: Layout, bits: int, group_size: int, symmetric: bool, scale_dtype: str = "float16"
) -> WeightScheme:
    """A `group_size` of -1 is a whole row."""
    codes: dict[int, Code] = {4: "int4", 8: "int8"}
    if type(bits) is not int:
        raise ValueError(f"bits is {bits!r}")
    if bits not in codes:
        raise refusal(f"{bits}-bit weights")
    if type(group_size) is not int or (group_size < 1 and group_size != -1):
        raise ValueError(f"group_size is {group_size!r}")
    unserved = None
    if bits == 8 and (layout == "awq" or not symmetric):
        unserved = "8-bit AWQ" if layout == "awq" else "zero points on 8-bit weights"
    return WeightScheme(
        layout=layout,
        code=codes[bits],
        group_size=max(group_size, 0),
        scale_dtype=scale_dtype if group_size > 0 else "float32",
        zero_points=not symmetric,
        unserved=unserved,
    )


def _in_blocks(scheme: WeightScheme, block: Sequence[int] | None) -> WeightScheme:
    if not block:
        return scheme
    if len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
        raise ValueError(f"a block is {block!r}")
    return replace(scheme, block_rows=block[0], group_size=block[1])


def _not_converted(config: Config) -> Iterator[Rule]:
    for name in (HEAD, *(config.get("modules_to_not_convert") or ()), *(config.get("ignored_layers") or ())):
        yield _within(name), None


def _within(name: str) -> str:
    """Matches the modules that have `name` among their dotted parts: "mlp.gate" is not in "mlp.gate_proj"."""
    return rf"(?:.*\.)?(?:{name})(?:\..*)?"


METHODS: dict[str, Callable[[Config], Iterator[Rule]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm_fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
}
