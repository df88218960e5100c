"""Choosing the product for a quantised weight.

torch's products have limits that vary with the card and the cuBLAS release, and some of their layouts are
private. So each layer is tried as it loads, and one that fails is widened instead.
"""

import logging
from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.kernels.cuda import rowwise, tiling
from workers.kernels.cuda.products import BlockFp8Linear, Fp8Linear, Int4Linear, Int8Linear
from workers.kernels.cuda.tiling import PRODUCT_TOKENS
from workers.kernels.cuda.widening import WideningLinear
from workers.kernels.interface import FusingLinear, Linear
from workers.kernels.quantized import QuantizedWeight

log = logging.getLogger(__name__)

PRODUCTS = (Fp8Linear, BlockFp8Linear, Int8Linear, Int4Linear)
TRIAL_OUTPUTS = 64
TRIAL_TOLERANCE = 0.1  # Rounding activations to FP8 costs about 0.03, and a wrong layout about 1.


def quantized_linear(
    weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype, *, gated: bool
) -> Linear:
    linear = _torch_product(weight, bias, dtype)
    if linear is None:
        linear = WideningLinear.of(weight, bias)
        for tokens in PRODUCT_TOKENS:  # Each tile's kernel is loaded now, and not under traffic.
            linear(weight.codes.new_zeros(tokens, weight.shape[1], dtype=dtype))
    if not gated:
        return linear
    if isinstance(linear, FusingLinear):
        return _GatedLinear(linear)
    return lambda x: rowwise.silu_mul(linear(x))


@dataclass(frozen=True, slots=True)
class _GatedLinear(FusingLinear):
    gate_up: FusingLinear

    def __call__(self, x: Tensor) -> Tensor:
        return rowwise.silu_mul(self.gate_up(x))

    def after_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        return rowwise.silu_mul(self.gate_up.after_norm(residual, update, weight, eps))

    def after_gate(self, gate_up: Tensor) -> Tensor:
        return rowwise.silu_mul(self.gate_up.after_gate(gate_up))


def _torch_product(weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> Linear | None:
    card = tiling.card_of(weight.codes.device)
    product = next((each for each in PRODUCTS if each.serves(weight, dtype, card)), None)
    if product is None:
        return None
    try:
        linear = product(weight, bias, dtype)
        if _passes_trial(linear, weight, bias, dtype):
            return linear
        reason = "its result is wrong"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
    _warn_once(
        f"{product.__name__} failed for a weight of {weight.shape}, so a slower kernel widens it: {reason}"
    )
    return None


def _passes_trial(linear: Linear, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Compares a spread of the outputs with those of the dequantised weight, for each size of batch."""
    outputs, inputs = weight.shape
    some = slice(None, None, outputs // TRIAL_OUTPUTS | 1)
    zeros = None if weight.zeros is None else weight.zeros[some]
    wide = replace(weight, codes=weight.codes[some], scales=weight.scales[some], zeros=zeros).dequantize()
    # The values stay within what a static scale can hold. Their size varies so that their scales differ too.
    wave = torch.arange(max(PRODUCT_TOKENS) * inputs, device=wide.device, dtype=torch.float32)
    x = (wave.sin() * (wave / 99).cos() * 100 * (weight.input_scale or 0.01)).view(-1, inputs).to(dtype)
    expected = F.linear(x.float(), wide, None if bias is None else bias[some].float())
    results = [(linear(x[:tokens])[:, some], expected[:tokens]) for tokens in PRODUCT_TOKENS]
    return x.is_meta or all((got - want).norm() <= TRIAL_TOLERANCE * want.norm() for got, want in results)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
