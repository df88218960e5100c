"""Runs the CUDA back end's quantised layers beside the dequantised weight's product in float32."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.gpu.kernel_errors import FP8, TOLERANCE, row_error
from workers.kernels.cuda import CudaKernels, tiling
from workers.kernels.cuda.linear import PRODUCTS
from workers.kernels.interface import FusingLinear
from workers.kernels.quantized import QuantizedWeight
from workers.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()


@dataclass(frozen=True, slots=True)
class Format:
    code: str
    group: int = 0  # inputs that share a scale; 0 is all
    rows: int = 1  # outputs that share a scale; 0 is all
    input_scale: float | None = None
    zeros: bool = False
    quantize_inputs: bool = True


FORMATS = {
    "fp8 by tensor, static": Format("fp8", rows=0, input_scale=0.02),
    "fp8 by tensor, fused, static": Format("fp8", rows=32, input_scale=0.02),
    "fp8 by row": Format("fp8"),
    "fp8 in blocks": Format("fp8", group=128, rows=128),
    "fp8 in blocks that a rank cuts": Format("fp8", group=128, rows=64),
    "fp8 weights only": Format("fp8", quantize_inputs=False),
    "int8 by row": Format("int8"),
    "int8, static": Format("int8", input_scale=0.04),
    "int8 in groups": Format("int8", group=32),
    "int4": Format("int4", group=128),
    "int4 with zeros": Format("int4", group=32, zeros=True),
    "int4 by row": Format("int4", zeros=True),
    "mxfp4": Format("fp4", group=32),
}


def random_weight(form, outputs, inputs, device):
    """Every code occurs, and neighbouring scales differ."""
    group, rows = form.group or inputs, form.rows or outputs
    shape = (outputs, inputs // (2 if form.code in ("int4", "fp4") else 1))
    codes = torch.randint(256, shape, dtype=torch.uint8, device=device)
    if form.code == "fp8":
        codes = codes.masked_fill(codes & 127 == 127, 0).view(FP8)  # Those two are NaN.
    elif form.code == "int8":
        codes = codes.view(torch.int8)
    typical = {"fp8": 100, "int8": 70, "int4": 5, "fp4": 3}[form.code] * inputs**0.5
    scales = (0.5 + torch.rand(-(-outputs // rows), -(-inputs // group), device=device)) / typical
    scales = scales.repeat_interleave(rows, 0)[:outputs].clone()  # A view would hold the rows cut off.
    return QuantizedWeight(
        code=form.code,
        codes=codes,
        scales=scales.bfloat16() if codes.dtype == torch.uint8 else scales,
        group_size=group,
        zeros=torch.randint_like(scales, 16, dtype=torch.uint8) if form.zeros else None,
        input_scale=form.input_scale,
        quantize_inputs=form.quantize_inputs,
    )


def intended_product(weight, dtype):
    card = tiling.card_of(weight.codes.device)
    return next((each.__name__ for each in PRODUCTS if each.serves(weight, dtype, card)), "WideningLinear")


def held_bytes(holder):
    """The memory behind all the tensors that a layer keeps."""

    def storages(item):
        if isinstance(item, torch.Tensor):
            return {item.untyped_storage().data_ptr(): item.untyped_storage().nbytes()}
        parts = [getattr(item, name) for name in getattr(item, "__dict__", getattr(item, "__slots__", ()))]
        return {start: size for part in parts for start, size in storages(part).items()}

    return sum(storages(holder).values())


def rounded_inputs(x, weight):
    """Float32 `x` as an 8-bit product sees it."""
    limit, blocks = 448 if weight.code == "fp8" else 127, x.unflatten(1, (-1, weight.group_size))
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-20) * (1 / limit)
    if weight.input_scale and weight.group_size == x.shape[1]:
        scales = x.new_tensor(weight.input_scale)
    codes = (blocks * scales.reciprocal()).clamp(-limit, limit)
    return ((codes.to(FP8).float() if weight.code == "fp8" else codes.round()) * scales).flatten(1)


def product_errors(weight, dtype, batches):
    """The layer, and the worst `row_error` of each way to call it, in units of the tolerance."""
    (outputs, inputs), device, wide = weight.shape, weight.codes.device, weight.dequantize()

    def random(*shape):
        return torch.randn(shape, device=device).to(dtype)

    bias, errors = random(outputs) / 4, {}
    linear = CudaKernels().quantized_linear(weight, bias, dtype, gated=False)
    fusing = isinstance(linear, FusingLinear)

    def compare(name, actual, x):
        expected = F.linear(rounded_inputs(x, weight) if fusing else x, wide, bias.float())
        # A norm's or a gate's result that is almost halfway between two codes may round either way.
        tolerance = max(TOLERANCE[dtype], TOLERANCE[torch.bfloat16] * fusing)
        errors[name] = max(errors.get(name, 0), row_error(actual, expected) / tolerance)

    for tokens in batches:
        x = random(tokens, inputs)
        x[1::3] = 0  # as in a graph's padding
        x[2::3, 5] = 30  # beyond a static scale's range
        compare("product", linear(x), x.float())
        if fusing:
            update, norm, gate_up = random(tokens, inputs), random(inputs), random(tokens, 2 * inputs)
            summed = (x.float() + update).to(dtype)
            normed = REFERENCE.add_rms_norm(summed.float(), None, norm, 1e-2)
            compare("after a norm", linear.after_norm(x, update, norm, 1e-2), normed)
            assert torch.equal(x, summed)
            compare("after a gate", linear.after_gate(gate_up), REFERENCE.silu_mul(gate_up.float()))
    # A group may take 5 bytes, for a float32 scale and a zero point.
    spare = held_bytes(linear) - weight.codes.nbytes - bias.nbytes
    assert 0 < spare <= 5 * weight.scales.numel(), "the layer holds more than its codes and scales"
    assert linear(random(0, inputs)).shape == (0, outputs)
    return linear, errors
