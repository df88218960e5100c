"""The in-memory form of a quantised weight. Every checkpoint format is read into it, for any back end."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Code = Literal["fp8", "int8", "int4", "fp4"]

FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)  # E2M1
INT4_MIDDLE = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class QuantizedWeight:
    """`weight[n, k] = (value(codes[n, k]) - zeros[n, g]) * scales[n, g]`, where `g = k // group_size`.

    A scale for a whole tensor or a block is repeated for each of its rows. Only the last group may be short.
    """

    code: Code
    # [N, K] of float8_e4m3fn or int8. Four-bit codes are [N, K / 2] of uint8, with the low nibble first.
    codes: Tensor
    scales: Tensor  # [N, G] of float32, bfloat16 or float16
    group_size: int
    zeros: Tensor | None = None  # [N, G] of uint8, for int4 only. None stands for INT4_MIDDLE.
    input_scale: float | None = None  # for a back end that quantises activations, if the checkpoint has one
    quantize_inputs: bool = True  # False if the checkpoint was not made for 8-bit activations

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (2 if self.codes.dtype == torch.uint8 else 1)

    def dequantize(self) -> Tensor:
        """`[N, K]` in float32."""

        def spread(groups: Tensor) -> Tensor:
            return groups.float().repeat_interleave(self.group_size, dim=1)[:, : self.shape[1]]

        values = self.codes
        if values.dtype == torch.uint8:
            values = torch.stack([values & 15, values >> 4], dim=2).flatten(1)
        if self.code == "fp4":
            values = torch.tensor(FP4_VALUES, device=values.device)[values.int()]
        elif self.code == "int4":
            values = values.float() - (INT4_MIDDLE if self.zeros is None else spread(self.zeros))
        return values.float() * spread(self.scales)
