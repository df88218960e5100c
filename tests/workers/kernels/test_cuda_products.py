"""The CUDA back end's quantised layers: on a GPU if there is one, else on an emulated card."""

import importlib.util
from collections import Counter
from unittest.mock import patch

import pytest
import torch

from tests.workers.kernels.conftest import DEVICE, GPU

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed"),
]
emulated = pytest.mark.skipif(GPU, reason="This poses as a particular card")

WIDENING = "WideningLinear"
PRODUCTS = {  # in bfloat16, on an H100 and on an A100
    "fp8 by tensor, static": ("Fp8Linear", WIDENING),
    "fp8 by tensor, fused, static": ("Fp8Linear", WIDENING),
    "fp8 by row": ("Fp8Linear", WIDENING),
    "fp8 in blocks": ("BlockFp8Linear", WIDENING),
    "fp8 in blocks that a rank cuts": ("BlockFp8Linear", WIDENING),
    "fp8 weights only": (WIDENING, WIDENING),
    "int8 by row": ("Int8Linear", "Int8Linear"),
    "int8, static": ("Int8Linear", "Int8Linear"),
    "int8 in groups": (WIDENING, WIDENING),
    "int4": ("Int4Linear", "Int4Linear"),
    "int4 with zeros": ("Int4Linear", "Int4Linear"),
    "int4 by row": (WIDENING, WIDENING),
    "mxfp4": (WIDENING, WIDENING),
}


def outcome(form, shape, dtype, capability, batches=(3,), every_tile=False):
    """The product that ran, and the calls that are out of tolerance."""
    from tests.gpu.emulation import emulated_card
    from tests.gpu.product_errors import FORMATS, Format, product_errors, random_weight
    from workers.kernels.cuda import linear

    torch.manual_seed(0)
    weight = random_weight(FORMATS[form] if isinstance(form, str) else Format(*form), *shape, DEVICE)
    trial = linear.PRODUCT_TOKENS if every_tile else (1,)  # The interpreter takes milliseconds a token.
    with emulated_card(capability), patch.object(linear, "PRODUCT_TOKENS", trial):
        layer, errors = product_errors(weight, dtype, batches)
    return type(layer).__name__, {call: error for call, error in errors.items() if not error <= 1}


@emulated
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_format_on_an_h100(run, name):
    batches = (3, 34) if PRODUCTS[name][0] == "Int4Linear" else (3,)
    assert run(outcome, name, (128, 512), torch.bfloat16, 90, batches) == (PRODUCTS[name][0], {})


@emulated
@pytest.mark.parametrize("name", ["fp8 by row", "fp8 in blocks"])
def test_an_a100_widens_fp8(run, name):
    assert run(outcome, name, (32, 256), torch.float16, 80) == (WIDENING, {})


@emulated
@pytest.mark.long
@pytest.mark.parametrize("capability", [90, 80])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_format_in_every_tile(run, name, dtype, capability):
    product = PRODUCTS[name][capability == 80]
    if dtype == torch.float32 or (product, dtype) == ("Int4Linear", torch.float16):
        product = WIDENING
    batches = (17,) if dtype == torch.float32 else (17, 33, 130) if "8" not in product else (33,)
    assert run(outcome, name, (48, 384), dtype, capability, batches, dtype == torch.bfloat16) == (product, {})


@pytest.mark.parametrize(
    ("form", "shape", "dtype"),
    [
        (("fp8",), (37, 50), torch.bfloat16),
        (("int8", 48), (9, 300), torch.float16),
        (("int4", 32, 1, None, True), (20, 96), torch.bfloat16),
        (("int4", 7), (5, 30), torch.float32),
        (("fp8", 16), (33, 48), torch.float32),
    ],
    ids=str,
)
def test_odd_shapes_and_float32_are_widened(run, form, shape, dtype):
    assert run(outcome, form, shape, dtype, 90) == (WIDENING, {})


@pytest.mark.parametrize("name", ["fp8 by row", "fp8 in blocks"])
def test_a_row_wider_than_a_program_holds(run, name):
    assert run(outcome, name, (16, 8320), torch.float16, 90)[1] == {}


def scale_shapes(name):
    from tests.gpu import emulation

    with patch.object(emulation, "_scaled_mm", wraps=emulation._scaled_mm) as product:
        outcome(name, (256, 512), torch.float16, 90, (1,))
    return product.call_args.args[3].shape


@emulated
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("fp8 by tensor, static", (1, 1)),
        ("fp8 by tensor, fused, static", (1, 256)),
        ("fp8 in blocks", (4, 2)),
        ("fp8 in blocks that a rank cuts", (4, 256)),
    ],
)
def test_repeated_scales_are_folded(run, name, shape):
    assert run(scale_shapes, name) == shape


def with_broken_product(fault):
    from tests.gpu import emulation
    from workers.kernels.cuda import linear

    def product(a, b):
        if fault == "refuses":
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        return emulation._cpu_int_mm(a, b).flip(1)

    with patch.object(emulation, "_int_mm", product), patch.object(linear, "log") as log:
        return outcome("int8 by row", (32, 64), torch.float16, 90), log.warning.call_args.args[0]


@emulated
@pytest.mark.parametrize(("fault", "reason"), [("refuses", "NOT_SUPPORTED"), ("errs", "wrong")])
def test_a_product_that_fails_its_trial_is_replaced_with_a_warning(run, fault, reason):
    result, warning = run(with_broken_product, fault)
    assert result == (WIDENING, {})
    assert "Int8Linear" in warning and reason in warning


def without_scales_by_row():
    """Poses as a cuBLAS that scales by row only for a large batch."""
    from tests.gpu import emulation

    scaled_mm, calls = emulation._scaled_mm, Counter()

    def product(a, b, scale_a, *rest, **keywords):
        calls[len(a), scale_a.numel() > 1] += 1
        if 1 < scale_a.numel() <= 16:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")
        return scaled_mm(a, b, scale_a, *rest, **keywords)

    with patch.object(emulation, "_scaled_mm", product):
        return outcome("fp8 by row", (32, 64), torch.bfloat16, 90, (3, 17)), calls


@emulated
def test_a_batch_size_that_cublas_refuses_is_scaled_afterwards(run):
    result, calls = run(without_scales_by_row)
    assert result == ("Fp8Linear", {})
    assert (calls[16, True], calls[32, True], calls[32, False]) == (1, 3, 0)


def codes_of(x, dtype):
    from workers.kernels.cuda.quantize import Quantizer

    return Quantizer(dtype, "static").quantize(x[None].to(DEVICE)).codes[0].view(torch.uint8).cpu()


def test_rounding_to_8_bits_is_torchs_and_saturates(run):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()  # Every tie is among these.
    halves = halves[~halves.isnan()]
    x = torch.cat([halves, halves.nextafter(2 * halves), halves.nextafter(0 * halves).nan_to_num()])
    assert torch.equal(run(codes_of, x, torch.int8).view(torch.int8), x.clamp(-127, 127).round().char())
    # Without FP8, a kernel takes its codes as bytes.
    assert torch.equal(
        run(codes_of, x, torch.uint8), x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    )


def model_step(folder, quantization, capability):
    """A step's logits from the CUDA back end and from the reference, and the kernels that it launched."""
    from tests.gpu.emulation import emulated_card
    from tests.support.runner_driver import make_batch, options
    from workers.kernels.cuda import CudaKernels, linear, rowwise
    from workers.kernels.reference import ReferenceKernels
    from workers.runner.model_runner import ModelRunner

    settings = options(folder, dtype="bfloat16", quantization=quantization, kv_cache_dtype="fp8")
    batch, launches = make_batch([(0, 0, [5]), (1, 0, [7, 200, 31, 9])], range(5)), Counter()
    with (
        emulated_card(capability),
        patch.object(linear, "PRODUCT_TOKENS", (1,)),
        patch.object(ModelRunner, "_warm_up"),
    ):
        runners = [ModelRunner(settings, kernels=kernels) for kernels in (CudaKernels(), ReferenceKernels())]
        kernel_type = type(rowwise.silu_mul_kernel)
        launch = kernel_type.run

        def counted(kernel, *arguments, **keywords):
            launches[kernel.fn.__name__.removesuffix("_kernel")] += 1
            return launch(kernel, *arguments, **keywords)

        with patch.object(kernel_type, "run", counted):
            return [runner.logits(batch).float() for runner in runners], launches


@emulated
def test_a_model_quantises_inside_its_norms_and_activations(run, tmp_path):
    from tests.support.checkpoints import tiny_checkpoint

    (logits, expected), launches = run(model_step, tiny_checkpoint(tmp_path, mlp_bias=True), "fp8", 90)
    assert (logits - expected).norm() < 0.15 * expected.norm()
    assert (launches["norm_quantize"], launches["add_rms_norm"], launches["silu_mul"]) == (4, 1, 0)
