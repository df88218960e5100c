"""Linear layers on torch's own FP8, int8 and int4 products. Each says which weights it serves.

The limits are those of torch 2.11 and cuBLAS. None of the products waits for the device, so graphs can
capture them.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from workers.kernels.cuda.quantize import SCALE_BLOCK, QuantizedRows, Quantizer, rescale
from workers.kernels.cuda.tiling import Card
from workers.kernels.cuda.widening import WideningLinear
from workers.kernels.interface import FusingLinear
from workers.kernels.quantized import INT4_MIDDLE, QuantizedWeight

FP8_ROWS = 16  # Tokens are padded to a multiple of this, which suits every one of cuBLAS's FP8 kernels.
INT8_ROWS = 32  # `_int_mm` refuses 16 rows or fewer.
INT4_GROUPS = (32, 64, 128, 256)
INT4_K_TILES = 8  # of 16 inputs each. The widening kernel reads the layout that this gives.
INT4_MOST_TOKENS = 32  # torch's kernel reads the weight again for every 16 tokens.


class EightBitLinear(FusingLinear):
    """A product of 8-bit weights and 8-bit activations."""

    _quantizer: Quantizer

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._codes = weight.codes.contiguous().t()  # cuBLAS wants its second matrix by columns.
        self._bias, self._dtype = bias, dtype

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(self._quantizer.quantize(x))

    def after_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        return self._multiply(self._quantizer.add_rms_norm(residual, update, weight, eps))

    def after_gate(self, gate_up: Tensor) -> Tensor:
        return self._multiply(self._quantizer.quantize(gate_up, gated=True))

    @abstractmethod
    def _multiply(self, rows: QuantizedRows) -> Tensor: ...


def _is_eight_bit(weight: QuantizedWeight, dtype: torch.dtype, multiple: int) -> bool:
    aligned = not any(side % multiple for side in weight.shape)
    return weight.quantize_inputs and dtype.itemsize == 2 and aligned


def _row_quantizer(weight: QuantizedWeight, row_multiple: int) -> Quantizer:
    if weight.input_scale is None:
        return Quantizer(weight.codes.dtype, "row", row_multiple=row_multiple)
    return Quantizer(weight.codes.dtype, "static", weight.input_scale, row_multiple)


class Fp8Linear(EightBitLinear):
    """`_scaled_mm` with a scale for each row and token, or with one for each tensor where those are equal.

    cuBLAS may have no kernel that scales by row, as is reported on an H100 for long rows and few tokens. A
    batch of such a size is multiplied unscaled, and a second kernel applies the scales.
    """

    @staticmethod
    def serves(weight: QuantizedWeight, dtype: torch.dtype, card: Card) -> bool:
        by_row = weight.code == "fp8" and weight.scales.shape[1] == 1
        return by_row and card.has_fp8 and _is_eight_bit(weight, dtype, 16)

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, bias, dtype)
        scales, self._quantizer = weight.scales.float().flatten(), _row_quantizer(weight, FP8_ROWS)
        self._by_tensor = weight.input_scale is not None and _all_equal(scales, scales[0])
        self._scales = (scales[:1] if self._by_tensor else scales).clone().view(1, -1)
        self._one = scales.new_ones(1, 1)
        self.refused_rows: set[int] = set()
        if not self._by_tensor:  # The second way's kernels are loaded now, and not under traffic.
            self._scale_afterwards(
                self._quantizer.quantize(scales.new_zeros(1, weight.shape[1], dtype=dtype))
            )

    def _multiply(self, rows: QuantizedRows) -> Tensor:
        if self._by_tensor:
            return self._scale_inside(rows, rows.scales[:, :1])
        if len(rows.codes) not in self.refused_rows:
            try:
                return self._scale_inside(rows, rows.scales.view(-1, 1))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # A refusal comes before any launch, so it cannot spoil a graph's capture.
                self.refused_rows.add(len(rows.codes))
        return self._scale_afterwards(rows)

    def _scale_inside(self, rows: QuantizedRows, scales: Tensor) -> Tensor:
        out = torch._scaled_mm(rows.codes, self._codes, scales, self._scales, self._bias, None, self._dtype)
        return out[: rows.tokens]

    def _scale_afterwards(self, rows: QuantizedRows) -> Tensor:
        sums = torch._scaled_mm(rows.codes, self._codes, self._one, self._one, out_dtype=torch.float32)
        return rescale(sums, rows, self._scales, self._bias, self._dtype)


class BlockFp8Linear(EightBitLinear):
    """`_scaled_mm` with a scale for every 128 inputs."""

    @staticmethod
    def serves(weight: QuantizedWeight, dtype: torch.dtype, card: Card) -> bool:
        in_blocks = weight.group_size == SCALE_BLOCK and weight.shape[1] % SCALE_BLOCK == 0
        return weight.code == "fp8" and in_blocks and card.has_block_fp8 and _is_eight_bit(weight, dtype, 16)

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, bias, dtype)
        self._quantizer = Quantizer(weight.codes.dtype, "block", row_multiple=FP8_ROWS)
        scales = weight.scales.float()
        (outputs, groups), folded = scales.shape, scales[::SCALE_BLOCK]
        # cuBLAS pads a row of square blocks' scales to a multiple of 4, and torch takes no padded rows.
        whole = outputs % SCALE_BLOCK == 0 and groups % 4 == 0
        if whole and _all_equal(scales.unflatten(0, (-1, SCALE_BLOCK)), folded[:, None]):
            self._scales = folded.clone(memory_format=torch.contiguous_format).t()
        else:
            self._scales = scales.t().contiguous()

    def _multiply(self, rows: QuantizedRows) -> Tensor:
        out = torch._scaled_mm(rows.codes, self._codes, rows.scales.t(), self._scales, out_dtype=self._dtype)
        return _add_bias(out[: rows.tokens], self._bias)


class Int8Linear(EightBitLinear):
    """`_int_mm`, which takes no scales, so a second kernel applies them."""

    @staticmethod
    def serves(weight: QuantizedWeight, dtype: torch.dtype, card: Card) -> bool:
        by_row = weight.code == "int8" and weight.scales.shape[1] == 1
        return by_row and card.capability >= 80 and _is_eight_bit(weight, dtype, 16)

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, bias, dtype)
        self._scales, self._quantizer = weight.scales.float().flatten(), _row_quantizer(weight, INT8_ROWS)

    def _multiply(self, rows: QuantizedRows) -> Tensor:
        return rescale(torch._int_mm(rows.codes, self._codes), rows, self._scales, self._bias, self._dtype)


class Int4Linear:
    """`_weight_int4pack_mm` for a few tokens. For more, the widening kernel reads the same packed weight."""

    @staticmethod
    def serves(weight: QuantizedWeight, dtype: torch.dtype, card: Card) -> bool:
        outputs, inputs = weight.shape
        aligned = outputs % 8 == 0 and inputs % max(16 * INT4_K_TILES, weight.group_size) == 0
        grouped = weight.code == "int4" and weight.group_size in INT4_GROUPS
        return grouped and aligned and dtype == torch.bfloat16 and card.capability >= 80

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        (outputs, _), codes = weight.shape, weight.codes.contiguous()
        high_first = (codes << 4).bitwise_or_(codes >> 4)
        self._packed = torch._convert_weight_to_int4pack(high_first, INT4_K_TILES)
        scales = weight.scales.float()
        offsets = torch.zeros_like(scales)
        if weight.zeros is not None:
            offsets = (INT4_MIDDLE - weight.zeros.float()) * scales
        self._factors = torch.stack([scales.t(), offsets.t()], dim=2).to(dtype).contiguous()
        self._group_size, self._bias = weight.group_size, bias
        self._widening = WideningLinear(
            "int4", self._packed.view(outputs, -1), self._factors, None, weight.group_size, bias
        )

    def __call__(self, x: Tensor) -> Tensor:
        if not 0 < len(x) <= INT4_MOST_TOKENS:
            return self._widening(x)
        return _add_bias(
            torch._weight_int4pack_mm(x, self._packed, self._group_size, self._factors), self._bias
        )


def _add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out.add_(bias)


def _all_equal(scales: Tensor, others: Tensor) -> bool:
    return not scales.is_meta and bool((scales == others).all())
