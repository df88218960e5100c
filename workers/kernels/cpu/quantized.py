"""Packing a quantised weight for `native/quantized.h`, which describes the layout and the products."""

from enum import IntEnum

import torch
from torch import Tensor

from workers.kernels.cpu import library
from workers.kernels.cpu.arena import Arena
from workers.kernels.cpu.jobs import PackedMatrix
from workers.kernels.quantized import QuantizedWeight

BLOCK = 32
ROWS_AT_ONCE = 4096  # bounds the temporary copies


class Product(IntEnum):
    FLOATS = 0
    WORDS = 1
    BYTES = 2
    DOTS = 3


def choose_product(weight: QuantizedWeight, dtype: torch.dtype, available: int) -> Product:
    """The quickest among the bits of `available`. float32 gets FLOATS, which alone is exact."""
    if dtype is torch.float32 or weight.code == "fp8" or _group_of(weight) % BLOCK:
        return Product.FLOATS
    wanted = Product.DOTS, Product.WORDS if weight.code == "int8" else Product.BYTES
    return next((product for product in wanted if available >> product & 1), Product.FLOATS)


def pack_quantized(
    build: int,
    arena: Arena,
    weight: QuantizedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
    product: Product,
    *,
    gated: bool,
) -> PackedMatrix:
    (rows, inputs), group = weight.shape, _group_of(weight)
    groups = (rows, -(-inputs // group))
    if weight.scales.shape != groups or (weight.zeros is not None and weight.zeros.shape != groups):
        raise ValueError(
            f"a weight of {weight.shape} in groups of {group} needs scales and zeros of {groups}"
        )
    columns = library.builds()[build].task_columns
    order = _column_order(rows, columns, gated)

    def by_task(source: Tensor) -> Tensor:
        packed = arena.empty(order.numel() * source[0].numel(), source.dtype)
        packed.view(len(order), -1, columns).copy_(source.reshape(rows, -1)[order].mT)
        return packed

    source, four_bit = weight.codes.view(torch.uint8), weight.codes.dtype is torch.uint8
    task_bytes = columns * (inputs + -inputs % BLOCK) // (1 + four_bit)
    codes = arena.empty(len(order) * task_bytes, torch.uint8)
    tasks = ROWS_AT_ONCE // columns
    for out, picked in zip(codes.split(tasks * task_bytes), order.split(tasks), strict=True):
        out.copy_(_interleave(source[picked], four_bit, per_lane=min(1 << product, 4)))
    scales = by_task(weight.scales)
    zeros = None if weight.zeros is None else by_task(weight.zeros.to(torch.uint8))
    bias = None if bias is None else by_task(bias.detach().float())
    outputs = rows // (1 + gated)
    fields = (
        *(codes.data_ptr(), _address(bias), library.CODES[weight.code], outputs, inputs, gated, False),
        *(scales.data_ptr(), _address(zeros), library.type_code(scales.dtype), group, int(product)),
    )
    tensors = tuple(tensor for tensor in (codes, bias, scales, zeros) if tensor is not None)
    return PackedMatrix(tensors, dtype, outputs, inputs, fields, takes_integers=product != Product.FLOATS)


def _group_of(weight: QuantizedWeight) -> int:
    """A group that spans the row also spans its padding."""
    inputs = weight.shape[1]
    return weight.group_size if weight.group_size < inputs else inputs + -inputs % BLOCK


def _column_order(rows: int, columns: int, gated: bool) -> Tensor:
    """`[tasks, columns]`: each column's row of the weight. Spare columns repeat one, and are never stored."""
    outputs, width = (rows // 2, columns // 2) if gated else (rows, columns)
    order = torch.arange(outputs + -outputs % width).clamp_(max=outputs - 1).view(-1, width)
    return torch.cat([order, order + outputs], dim=1) if gated else order


def _interleave(codes: Tensor, four_bit: bool, per_lane: int) -> Tensor:
    """Takes `[tasks, columns, bytes of a row]`."""
    if four_bit:
        codes = torch.stack([codes & 15, codes >> 4], dim=3).flatten(2)
    tasks, columns, inputs = codes.shape
    codes = torch.nn.functional.pad(codes, (0, -inputs % BLOCK))
    if four_bit:
        first, second = codes.view(tasks, 2, 2, columns // 4, -1).unbind(2)
        codes = (first | second << 4).flatten(1, 2)
    return codes.unflatten(2, (-1, per_lane)).transpose(1, 2).flatten()


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
