"""The CPU's quantised products against the dequantised weight, in every build that this machine can run."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from workers.kernels import cpu
from workers.kernels.cpu.quantized import Product
from workers.kernels.quantized import QuantizedWeight

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")
each_code = pytest.mark.parametrize("code", ["fp8", "int8", "int4", "int4 with zeros", "fp4"])
# The error that rounding may leave in an activation, as a share of the largest in its block of 32.
ROUNDING = {Product.FLOATS: 0, Product.WORDS: 0, Product.BYTES: 1 / 254, Product.DOTS: 1 / 254}


@pytest.fixture(params=["as detected", "with dot products"])
def any_kernels(request, kernels, monkeypatch):
    if request.param == "as detected":
        return kernels
    if cpu.library.native.__name__ != "wide._native":
        pytest.skip("only the wide build spells out the dot-product instructions")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"dot": True})
    return cpu.CpuKernels("portable")


def random_weight(code, rows, inputs, group, scale_dtype=torch.float32):
    code, groups = code.split()[0] if (has_zeros := "zeros" in code) else code, (rows, -(-inputs // group))
    codes = torch.randint(256, (rows, inputs // (2 if "4" in code else 1)), dtype=torch.uint8)
    if code == "fp8":
        codes = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)  # That code is NaN.
    largest = {"fp8": 100, "int8": 64}.get(code, 4)
    return QuantizedWeight(
        code=code,
        codes=codes.view(torch.int8) if code == "int8" else codes,
        scales=(torch.randn(groups) / largest / inputs**0.5).to(scale_dtype),
        group_size=group,
        zeros=torch.randint(16, groups, dtype=torch.uint8) if has_zeros else None,
    )


def product_of(linear):
    return Product(linear.matrix.fields[-1])


def error_bound(linear, x, weight):
    """What rounding every activation the wrong way would add up to."""
    sizes = F.pad(x.abs().double(), (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    in_block = sizes.amax(2).repeat_interleave(32, 1)[:, : x.shape[1]] * ROUNDING[product_of(linear)]
    return (in_block + x.abs().amax(1, keepdim=True) / 65_000) @ weight.dequantize().double().abs().T


@each_code
def test_products_stay_within_the_rounding_of_the_activations(any_kernels, code):
    choose = random.Random(code).choice
    for inputs, group in [
        (2, 2),
        (50, 50),
        (64, 16),
        (72, 24),
        (288, 96),
        (576, 32),
        (704, 128),
        (1344, 1344),
    ]:
        outputs, rows = choose([1, 7, 64, 70]), choose([1, 2, 7, 9, 17])
        weight = random_weight(
            code, outputs, inputs, group, choose([torch.float32, torch.float16, torch.bfloat16])
        )
        bias, x = choose([None, torch.randn(outputs)]), torch.randn(rows, inputs)
        expected = F.linear(x.double(), weight.dequantize().double(), None if bias is None else bias.double())
        exact = any_kernels.quantized_linear(weight, bias, torch.float32, gated=False)
        torch.testing.assert_close(exact(x), expected.float(), rtol=1e-5, atol=2e-5)
        quick = any_kernels.quantized_linear(weight, bias, torch.bfloat16, gated=False)
        error = (quick(x) - expected).abs()
        assert (error <= error_bound(quick, x, weight) + 2e-5).all()
        assert error.norm() <= 0.01 * expected.norm() + 0.02  # Errors mostly cancel.
        assert torch.equal(quick(x.bfloat16()), quick(x.bfloat16().float()).bfloat16())
        assert quick(x[:0]).shape == (0, outputs)


@each_code
def test_the_largest_codes_and_activations_do_not_overflow(any_kernels, code):
    weight = random_weight(code, 32, 256, 256)
    extremes = torch.tensor(
        [0x00, 0x77, 0x7E, 0x80, 0xFE, 0xEE] + [0xFF] * (code != "fp8"), dtype=torch.uint8
    )
    weight.codes.view(torch.uint8)[:] = extremes[torch.arange(32) % len(extremes), None]
    if weight.zeros is not None:
        weight.zeros[:] = 15 * (torch.arange(32)[:, None] % 2)
    x = torch.tensor([[3e4], [-3e4], [1e-20], [0]]).expand(4, 256).contiguous()
    linear = any_kernels.quantized_linear(weight, None, torch.bfloat16, gated=False)
    torch.testing.assert_close(linear(x), x @ weight.dequantize().T, rtol=1e-4, atol=0)


@each_code
def test_an_outlier_or_a_nan_spoils_only_its_own_block_or_row(any_kernels, code):
    weight, x = random_weight(code, 40, 128, 32), torch.randn(3, 128)
    weight.scales[:, 0] = 0
    x[0, 0], x[1, 40] = 300, torch.nan
    out = any_kernels.quantized_linear(weight, None, torch.bfloat16, gated=False)(x)
    expected = x[::2] @ weight.dequantize().T
    assert (out[::2] - expected).norm() < 0.015 * expected.norm()
    assert out[1].isnan().all()


@each_code
def test_a_gated_product_is_the_silu_of_its_halves(any_kernels, code):
    weight, bias, x = random_weight(code, 2 * 35, 96, 32), torch.randn(2 * 35), torch.randn(9, 96)
    gate, up = any_kernels.quantized_linear(weight, bias, torch.bfloat16, gated=False)(x).chunk(2, 1)
    gated = any_kernels.quantized_linear(weight, bias, torch.bfloat16, gated=True)(x)
    torch.testing.assert_close(gated, F.silu(gate) * up, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("code", ["fp8", "int8", "int4"])
def test_a_row_is_the_same_in_any_batch_and_on_any_threads(any_kernels, code):
    weight, x = random_weight(code, 130, 288, 32), torch.randn(100, 288)
    linear = any_kernels.quantized_linear(weight, None, torch.bfloat16, gated=False)
    whole = linear(x)
    for rows in range(1, 10):
        assert torch.equal(linear(x[rows : 2 * rows]), whole[rows : 2 * rows])
    torch.set_num_threads(3)
    assert torch.equal(linear(x), whole)


def test_each_weight_gets_the_quickest_product_of_the_processor(wide_module, monkeypatch):
    monkeypatch.setattr(cpu.library, "native", wide_module)

    def products(dtype, group=32, **features):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
        kernels = cpu.CpuKernels("portable")
        weights = [random_weight(code, 4, 64, group) for code in ("fp8", "int8", "int4", "fp4")]
        return [product_of(kernels.quantized_linear(w, None, dtype, gated=False)).name for w in weights]

    assert products(torch.bfloat16) == ["FLOATS", "WORDS", "BYTES", "BYTES"]
    assert products(torch.float16, dot=True) == ["FLOATS", "DOTS", "DOTS", "DOTS"]
    assert products(torch.float32, dot=True) == products(torch.bfloat16, group=16) == ["FLOATS"] * 4


@each_code
def test_packing_keeps_the_weight_as_narrow_as_it_came(kernels, code):
    weight = random_weight(code, 128, 256, 32, torch.float16)
    packed = kernels.quantized_linear(weight, None, torch.bfloat16, gated=False).matrix.tensors
    given = [tensor for tensor in (weight.codes, weight.scales, weight.zeros) if tensor is not None]
    assert [tensor.nbytes for tensor in packed] == [tensor.nbytes for tensor in given]


def test_scales_that_do_not_match_the_groups_are_refused():
    weight = replace(random_weight("int8", 4, 64, 64), group_size=32)
    with pytest.raises(ValueError, match="needs scales"):
        cpu.CpuKernels().quantized_linear(weight, None, torch.bfloat16, gated=False)
