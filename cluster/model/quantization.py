"""Which of a model's linear modules are quantised, and how."""

import math
import re
from dataclasses import dataclass, replace
from typing import Literal

from cluster.model.cache_spec import ITEM_BYTES

Code = Literal["fp8", "int8", "int4", "fp4"]
# How a checkpoint stores a weight. "unquantized" is a weight that Baton quantises as it loads.
Layout = Literal["unquantized", "unpacked", "packed", "gptq", "gptq_v2", "awq", "mxfp4"]

HEAD = "lm_head"
ANY_MODULE = ".*"
# The groups of `--quantization`. A CPU's are as small as llama.cpp's, and a GPU's suit torch's int4 product.
CPU_GROUP = 32
GPU_GROUP = 128
LEAST_GROUP = 32
GPU_INT4_GROUP_BYTES = 4  # torch's int4 product keeps a 16-bit scale and a 16-bit offset.


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightScheme:
    layout: Layout
    code: Code
    group_size: int = 0  # This many inputs share a scale, or a whole row if 0.
    block_rows: int = 1  # This many rows share their scales, or all rows if 0.
    scale_dtype: str = "float32"
    zero_points: bool = False
    quantized_inputs: bool = False  # whether the format means activations to be in 8 bits too
    static_inputs: bool = False  # whether the checkpoint has a scale for them
    on_gpu: bool = False
    unserved: str | None = None  # what Baton lacks to serve the scheme, which it can still simulate

    @property
    def bits(self) -> int:
        return 4 if self.code in ("int4", "fp4") else 8

    @property
    def name(self) -> str:
        return f"{self.code}-g{self.group_size}" if self.group_size else self.code

    def group_within(self, columns: range) -> int:
        """The group size of a rank's slice. Groups that the slice cuts are split, and repeat their scale."""
        return math.gcd(self.group_size, columns.start, columns.stop) if self.group_size else len(columns)

    def weight_bytes(self, rows: int, columns: range) -> int:
        """The memory that a rank's slice of a weight takes, with its scales and zero points."""
        group_bytes = ITEM_BYTES[self.scale_dtype] + self.zero_points
        if self.on_gpu and self.code == "int4":
            group_bytes = max(group_bytes, GPU_INT4_GROUP_BYTES)
        groups = len(columns) // self.group_within(columns)
        return rows * (len(columns) * self.bits // 8 + groups * group_bytes)


# A regular expression for whole module names, and their scheme. None leaves them unquantised.
Rule = tuple[str, WeightScheme | None]


@dataclass(frozen=True, slots=True)
class QuantizationSpec:
    method: str  # such as "gptq", or "on-load" for `--quantization`
    rules: tuple[Rule, ...]  # The first that matches a module decides.

    @property
    def schemes(self) -> list[WeightScheme]:
        return list(dict.fromkeys(scheme for _, scheme in reversed(self.rules) if scheme))

    @property
    def name(self) -> str:
        return f"{self.method} {'+'.join(dict.fromkeys(scheme.name for scheme in self.schemes))}"

    @property
    def unserved(self) -> str | None:
        return next((scheme.unserved for scheme in self.schemes if scheme.unserved), None)

    @property
    def alignment(self) -> int:
        """A slice that starts and ends on multiples of this cuts no group."""
        return math.lcm(*(scheme.group_size or 1 for scheme in self.schemes))

    def scheme_of(self, module: str) -> WeightScheme | None:
        return next((scheme for pattern, scheme in self.rules if re.fullmatch(pattern, module)), None)


def quantize_on_load(code: Code, widths: int, *, on_gpu: bool) -> QuantizationSpec:
    """The schemes of `--quantization`. `widths` is the greatest common divisor of the layers' inputs."""
    scheme = WeightScheme(layout="unquantized", code=code, quantized_inputs=code != "int4", on_gpu=on_gpu)
    if code == "fp8" or (on_gpu and code == "int8"):  # torch's 8-bit products take one scale for a row.
        return QuantizationSpec("on-load", ((HEAD, None), (ANY_MODULE, scheme)))
    group = math.gcd(widths, GPU_GROUP if on_gpu else CPU_GROUP)
    scheme = replace(
        scheme,
        group_size=group if group >= LEAST_GROUP else 0,
        scale_dtype="bfloat16" if on_gpu else "float16",
    )
    # The head is a large part of what a CPU reads in a step, but it loses too much in 4 bits.
    head = None if on_gpu else replace(scheme, code="int8")
    return QuantizationSpec("on-load", ((HEAD, head), (ANY_MODULE, scheme)))
