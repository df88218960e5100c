"""Builds every kernel for three cards, through the launchers, at the shapes of real models."""

import importlib.util
import itertools
import re
from collections import Counter
from unittest.mock import patch

import pytest
import torch

from tests.support.cuda_compile import CARDS, compiler, misfits
from workers.kernels.interface import AttentionMetadata, FusingLinear, HeadNorm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed"),
]

MODELS = {
    "llama-8b": {"hidden": 4096, "mlp": 14336, "heads": 32, "kv_heads": 8},
    "llama-70b-tp2": {"hidden": 8192, "mlp": 14336, "heads": 32, "kv_heads": 4},
    "window-and-head-norm": {
        "hidden": 5120,
        "mlp": 25600,
        "heads": 64,
        "kv_heads": 8,
        "window": 4096,
        "head_norm": True,
    },
    "groups-of-seven": {"hidden": 3584, "mlp": 18944, "heads": 28, "kv_heads": 4, "dtype": torch.float16},
    "heads-of-64": {"hidden": 576, "mlp": 1536, "heads": 9, "kv_heads": 3, "dim": 64},
    "heads-of-256": {"hidden": 3072, "mlp": 9216, "heads": 12, "kv_heads": 4, "dim": 256},
    "float32": {"hidden": 576, "mlp": 1536, "heads": 9, "kv_heads": 3, "dim": 64, "dtype": torch.float32},
    "float32-8b": {"hidden": 4096, "mlp": 14336, "heads": 32, "kv_heads": 8, "dtype": torch.float32},
}
MODELS |= {f"{name}-fp8-kv": model | {"kv": torch.float8_e4m3fn} for name, model in MODELS.items()}
QUICK = [("sm_80", "llama-70b-tp2-fp8-kv"), ("sm_90", "llama-70b-tp2"), ("sm_90", "float32")]
TARGETS = [
    pytest.param(
        (card, model), id=f"{card}-{model}", marks=() if (card, model) in QUICK else pytest.mark.long
    )
    for card in CARDS
    for model in MODELS
]
REAL_SHAPES = {  # hidden size, MLP size, heads and KV heads
    "llama-70b": (8192, 28672, 64, 8),
    "qwen2.5-7b": (3584, 18944, 28, 4),
    "qwen2.5-72b": (8192, 29568, 64, 8),
    "qwen3-32b": (5120, 25600, 64, 8),
}
PRODUCT_FORMATS = [  # Those that differ in their kernels.
    *("fp8 by tensor, static", "fp8 by row", "fp8 in blocks", "int8 by row", "int8, static"),
    *("int8 in groups", "int4", "int4 with zeros", "int4 by row", "mxfp4"),
]


def launch_step(
    decodes, chunks, hidden, mlp, heads, kv_heads, window=0, head_norm=False, dim=128, dtype=None, kv=None
):
    from workers.kernels.cuda import CudaKernels

    activations = dtype or torch.bfloat16

    def empty(*shape, dtype=None):
        return torch.empty(shape, dtype=dtype or activations, device="meta")

    def ints(*shape):  # at any alignment, like slices of one upload
        return empty(1 + len(chunks), *shape, dtype=torch.int32)[-1]

    kernels, tokens, sequences = CudaKernels(), (decodes or 0) + sum(chunks), (decodes or 0) + len(chunks)
    table = ints(sequences, tokens)
    metadata = AttentionMetadata(
        ints(tokens), ints(tokens), ints(sequences + 1), ints(sequences), table, decodes, tokens
    )
    cache = empty(32, 2, 20_000, kv_heads, 16, dim, dtype=kv)
    norm = HeadNorm(empty(dim), empty(dim), 1e-6) if head_norm else None
    qkv, cos_sin = empty(tokens, (heads + 2 * kv_heads) * dim), empty(8192, dim, dtype=torch.float32)
    kernels.add_rms_norm(empty(tokens, hidden), None, empty(hidden), 1e-5)
    kernels.add_rms_norm(empty(tokens, hidden), empty(tokens, hidden), empty(hidden), 1e-5)
    kernels.attention(
        kernels.rope_and_store(qkv, cos_sin, norm, cache[1], metadata), cache[1], metadata, window
    )
    kernels.silu_mul(empty(tokens, 2 * mlp))
    kernels.gather(cache, ints(tokens), empty(kv_heads, 32, 2, tokens, dim, dtype=kv))
    kernels.scatter(cache, ints(tokens), len(chunks) % kv_heads, empty(1, 32, 2, tokens, dim, dtype=kv))


def launch_steps(model):
    """Batches of many shapes. The last is a graph's bucket, whose decodes the host cannot count."""
    for batch in [(1, []), (16, []), (256, []), (0, [2048]), (1, [2]), (3, [5, 33, 700]), (None, [1, 63])]:
        launch_step(*batch, **model)


@pytest.fixture(scope="module")
def build():
    with compiler() as build:
        yield build


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def builds(build, target):
    card, model = target
    return build(card, launch_steps, MODELS[model])


def test_no_batch_shape_compiles_a_kernel_again(builds):
    twice = ["add_rms_norm", "copy"]  # with and without an update; to and from the wire
    once = ["decode", "merge", "prefill", "rope_and_store", "silu_mul"]
    assert sorted(each.kernel.removesuffix("_kernel") for each in builds) == sorted(2 * twice + once)


def test_kernels_fit_the_card_without_spilling(builds):
    assert misfits(builds) == []


def test_attention_uses_the_matrix_units_unless_they_would_round_float32(builds, target):
    card, model = target
    ptx = {each.kernel: each.ptx for each in builds}
    if MODELS[model].get("dtype") == torch.float32:
        assert not [kernel for kernel in ptx if "tf32" in ptx[kernel]]
        return
    assert ("wgmma.mma_async" if card == "sm_90" else "mma.sync") in ptx["prefill_kernel"]
    assert "mma.sync" in ptx["decode_kernel"]
    for kernel in ("prefill_kernel", "decode_kernel"):
        assert re.search(r"cp\.async\.cg\.shared\.global .* 0x10", ptx[kernel]), "no 16-byte prefetch"


# torch's own version for the meta device works only inside its compiler.
INT4_ON_META = patch("torch._weight_int4pack_mm", lambda x, packed, *_: x.new_empty(len(x), 8 * len(packed)))


@INT4_ON_META
def launch_products(name, dtype, hidden, mlp):
    """An MLP's two layers, for batches of many sizes. The weights' values are never read."""
    from tests.gpu.product_errors import FORMATS, random_weight
    from workers.kernels.cuda import CudaKernels

    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    up, down = (
        CudaKernels().quantized_linear(random_weight(FORMATS[name], *shape, "meta"), bias, dtype, gated=False)
        for shape, bias in [((2 * mlp, hidden), empty(2 * mlp)), ((hidden, mlp), None)]
    )
    for tokens in (1, 16, 32, 48, 255, 2048):
        up(empty(tokens, hidden))
        down(empty(tokens, mlp))
        if isinstance(up, FusingLinear):
            up.after_norm(empty(tokens, hidden), empty(tokens, hidden), empty(hidden), 1e-5)
            down.after_gate(empty(tokens, 2 * mlp))


@INT4_ON_META
def launch_real_shapes(name, hidden, mlp, heads, kv_heads, tp):
    """One rank's four layers. Fails if torch's product would not serve one of them."""
    from tests.gpu.product_errors import FORMATS, intended_product, random_weight
    from workers.kernels.cuda import CudaKernels

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    inner, queries, keys = -(-mlp // 128 // tp) * 128, 128 * heads // tp, 128 * kv_heads // tp
    layers = []
    for shape in [(queries + 2 * keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)]:
        weight = random_weight(FORMATS[name], *shape, "meta")
        layers.append(CudaKernels().quantized_linear(weight, empty(shape[0]), torch.bfloat16, gated=False))
        assert type(layers[-1]).__name__ == intended_product(weight, torch.bfloat16) != "WideningLinear", (
            shape
        )
    if isinstance(layers[0], FusingLinear):
        for update in (None, empty(7, hidden)):
            layers[0].after_norm(empty(7, hidden), update, empty(hidden), 1e-5)
        layers[-1].after_gate(empty(7, 2 * inner))


@pytest.mark.long
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("model", REAL_SHAPES)
@pytest.mark.parametrize("name", ["fp8 by row", "fp8 in blocks", "int8 by row", "int4"])
def test_torchs_products_serve_real_models_on_an_h100(build, name, model, tp):
    assert misfits(build("sm_90", launch_real_shapes, name, *REAL_SHAPES[model], tp)) == []


def product_cases():
    quick = [("sm_90", "fp8 by row", torch.bfloat16)]
    for case in itertools.product(CARDS, PRODUCT_FORMATS, [torch.bfloat16, torch.float16, torch.float32]):
        if case[0] != "sm_89" or case[2] == torch.bfloat16:
            yield pytest.param(*case, marks=() if case in quick else pytest.mark.long)


@pytest.mark.parametrize(("card", "name", "dtype"), list(product_cases()), ids=str)
def test_quantised_products_fit_the_card(build, card, name, dtype):
    builds = build(card, launch_products, name, dtype, 8192, 28672)
    assert misfits(builds) == []
    # Each of the two layers has at most three tiles, whatever the batch.
    assert 0 < max(Counter(each.kernel for each in builds).values()) <= 6
    for each in builds:
        assert "tf32" not in each.ptx, each.kernel
        assert not re.search(r"(mul|fma\.rn)\.ftz", each.ptx), "small FP8 codes pass through subnormal floats"
