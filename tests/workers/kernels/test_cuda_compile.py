"""Builds every kernel for three cards, through the launchers, at the shapes of real models."""

import importlib.util
import itertools
import re
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.support.cuda_compile import CARDS, compiler, misfits
from workers.kernels.interface import AttentionMetadata, FusingLinear, HeadNorm, Scoring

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
    "heads-of-512": {"hidden": 5376, "mlp": 21504, "heads": 32, "kv_heads": 4, "dim": 512},
    "float32": {"hidden": 576, "mlp": 1536, "heads": 9, "kv_heads": 3, "dim": 64, "dtype": torch.float32},
    "float32-8b": {"hidden": 4096, "mlp": 14336, "heads": 32, "kv_heads": 8, "dtype": torch.float32},
}
MODELS |= {f"{name}-fp8-kv": model | {"kv": torch.float8_e4m3fn} for name, model in MODELS.items()}
MODELS |= {
    "heads-of-80": MODELS["llama-8b"] | {"dim": 80},
    "heads-of-96": MODELS["llama-8b"] | {"dim": 96, "kv_heads": 32},
    "heads-of-192": MODELS["llama-8b"] | {"dim": 192},
    "a-group-of-71": MODELS["heads-of-64"] | {"heads": 71, "kv_heads": 1},
    "sinks": MODELS["heads-of-64"] | {"heads": 64, "kv_heads": 8, "window": 128, "sinks": True},
    "soft-cap": MODELS["heads-of-256"] | {"window": 4096, "cap": 50},
    "float32-512": MODELS["heads-of-512"] | {"dtype": torch.float32},
}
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


# Decodes and chunks of many shapes. The last is a graph's bucket, whose decodes the host cannot count.
BATCHES = [(1, []), (16, []), (256, []), (0, [2048]), (1, [2]), (3, [5, 33, 700]), (None, [1, 63])]


def on_meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def step_metadata(decodes, chunks):
    def ints(*shape):  # at any alignment, like slices of one upload
        return on_meta(1 + len(chunks), *shape, dtype=torch.int32)[-1]

    tokens, sequences = (decodes or 0) + sum(chunks), (decodes or 0) + len(chunks)
    table = ints(sequences, tokens)
    return AttentionMetadata(
        ints(tokens), ints(tokens), ints(sequences + 1), ints(sequences), table, decodes, tokens
    )


def launch_step(
    metadata, hidden, mlp, heads, kv_heads,
    window=0, head_norm=False, dim=128, dtype=torch.bfloat16, kv=None, cap=0, sinks=False,
):  # fmt: skip
    from workers.kernels.cuda import CudaKernels

    def empty(*shape, dtype=dtype):
        return on_meta(*shape, dtype=dtype)

    kernels, tokens, kv = CudaKernels(), len(metadata.slots), kv or dtype
    scoring = Scoring(None, cap, empty(heads, dtype=torch.float32) if sinks else None)
    cache = empty(32, 2, 20_000, kv_heads, 16, dim, dtype=kv)
    norm = HeadNorm(empty(dim), empty(dim), 1e-6) if head_norm else None
    qkv, cos_sin = empty(tokens, (heads + 2 * kv_heads) * dim), empty(8192, dim, dtype=torch.float32)
    kernels.add_rms_norm(empty(tokens, hidden), None, empty(hidden), 1e-5)
    kernels.add_rms_norm(empty(tokens, hidden), empty(tokens, hidden), empty(hidden), 1e-5)
    queries = kernels.rope_and_store(qkv, cos_sin, norm, cache[1], metadata)
    kernels.store(empty(tokens, kv_heads, dim), empty(tokens, kv_heads, dim), cache[1], metadata)
    kernels.attention(queries, cache[1], metadata, window, scoring=scoring)
    kernels.silu_mul(empty(tokens, 2 * mlp))
    kernels.gather(cache, metadata.slots, empty(kv_heads, 32, 2, tokens, dim, dtype=kv))
    kernels.scatter(cache, metadata.slots, tokens % kv_heads, empty(1, 32, 2, tokens, dim, dtype=kv))


def launch_steps(model):
    for batch in BATCHES:
        launch_step(step_metadata(*batch), **model)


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
    once = ["decode", "merge", "prefill", "rope_and_store", "silu_mul", "store"]
    assert sorted(each.kernel.removesuffix("_kernel") for each in builds) == sorted(2 * twice + once)


def test_kernels_fit_the_card_without_spilling(builds):
    assert misfits(builds) == []


def test_attention_uses_the_matrix_units_unless_they_would_round_float32(builds, target):
    card, model = target
    ptx = {each.kernel: each.ptx for each in builds}
    if MODELS[model].get("dtype") == torch.float32:
        assert not [kernel for kernel in ptx if "tf32" in ptx[kernel]]
        return
    tall = MODELS[model].get("dim", 128) <= 256  # Hopper's own products take 64 rows.
    assert ("wgmma.mma_async" if card == "sm_90" and tall else "mma.sync") in ptx["prefill_kernel"]
    assert "mma.sync" in ptx["decode_kernel"]
    for kernel in ("prefill_kernel", "decode_kernel"):
        assert re.search(r"cp\.async\.cg\.shared\.global .* 0x10", ptx[kernel]), "no 16-byte prefetch"


def launch_encoder(heads, dim, dtype):
    from workers.kernels.cuda import CudaKernels

    for batch in BATCHES[:-1]:
        metadata, kernels = step_metadata(*batch), CudaKernels()
        rows, gain = on_meta(len(metadata.slots), heads * dim, dtype=dtype), on_meta(heads * dim, dtype=dtype)
        kernels.encoder_attention(on_meta(len(rows), 3 * heads * dim, dtype=dtype), heads, metadata)
        kernels.add_layer_norm(rows, rows, gain, gain, 1e-12)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.long)], ids=str
)
@pytest.mark.parametrize("shape", [(16, 64), pytest.param((12, 32), marks=pytest.mark.long)], ids=str)
@pytest.mark.parametrize("card", [pytest.param(c, marks=[pytest.mark.long] * (c != "sm_90")) for c in CARDS])
def test_an_encoders_kernels_compile_once_and_fit(build, card, shape, dtype):
    builds = build(card, launch_encoder, *shape, dtype)
    assert len(builds) == 2 and misfits(builds) == []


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


def long_except(quick, cases):
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.long) for case in cases]


def launch_latents(heads, dtype, kv):
    from workers.kernels.cuda import CudaKernels

    cache = on_meta(20_000, 16, 576, dtype=kv)
    for metadata in itertools.starmap(step_metadata, BATCHES):
        queries, latents = (
            on_meta(len(metadata.slots), *rest, dtype=dtype) for rest in [(heads, 576), (576,)]
        )
        CudaKernels().latent_attention(queries, latents, cache, metadata, 512, 0.1)


LATENT_SHAPES = [  # heads, and the dtypes of the activations and of the cache
    (16, torch.bfloat16, torch.bfloat16),
    (128, torch.bfloat16, torch.bfloat16),
    (64, torch.float16, torch.float8_e4m3fn),
    (16, torch.float32, torch.float32),
]


@pytest.mark.long
@pytest.mark.parametrize(("heads", "dtype", "kv"), LATENT_SHAPES, ids=str)
@pytest.mark.parametrize("card", CARDS)
def test_latent_attention_compiles_once_and_fits_the_card(build, card, heads, dtype, kv):
    builds = build(card, launch_latents, heads, dtype, kv)
    assert misfits(builds) == []
    assert sorted(each.kernel for each in builds) == [
        f"{name}_kernel" for name in ("decode", "merge", "prefill", "store")
    ]


def launch_deltas(ratio, dtype):
    from tests.gpu.delta_errors import DeltaCase
    from workers.kernels.cuda import CudaKernels

    case = DeltaCase([], key_heads=16, ratio=ratio, key_dim=128, value_dim=128)
    rule, states = case.rule("meta"), on_meta(600, 16, case.head_floats, dtype=torch.float32)
    for metadata in itertools.starmap(step_metadata, BATCHES):
        qkv, gates = (
            on_meta(len(metadata.slots), width, dtype=dtype) for width in (case.channels, 16 * ratio)
        )
        CudaKernels().gated_delta(qkv, gates, gates, rule, states, metadata)


DELTA_SHAPES = [(1, torch.float32), (2, torch.bfloat16), (3, torch.float16), (4, torch.bfloat16)]


@pytest.mark.parametrize(
    ("card", "ratio", "dtype"),
    long_except([("sm_90", 2, torch.bfloat16)], [(card, *shape) for card in CARDS for shape in DELTA_SHAPES]),
    ids=str,
)
def test_gated_delta_compiles_once_and_fits_the_card(build, card, ratio, dtype):
    builds = build(card, launch_deltas, ratio, dtype)
    assert misfits(builds) == []
    assert sorted(each.kernel for each in builds) == ["convolve_kernel", "recur_kernel"]


MIXTURES = {
    "qwen3-next": {"count": 512, "choices": 10, "hidden": 2048, "inner": 512},
    "mixtral": {"count": 8, "choices": 2, "hidden": 4096, "inner": 14336},
    "gpt-oss": {"count": 32, "choices": 4, "hidden": 2880, "inner": 2880, "bias": True, "clamped": True},
}
EXPERT_SHAPES = [
    ("qwen3-next", None, torch.bfloat16),
    ("qwen3-next", "fp8 in blocks", torch.bfloat16),
    ("qwen3-next", "int4 with zeros", torch.float16),
    ("mixtral", None, torch.float32),
    ("mixtral", "fp8 by row", torch.bfloat16),
    ("mixtral", "int8 by row", torch.float16),
    ("mixtral", "int4", torch.bfloat16),
    ("gpt-oss", None, torch.float16),
    ("gpt-oss", "mxfp4", torch.bfloat16),
    ("gpt-oss", "mxfp4", torch.float32),
]


def launch_experts(model, form, dtype, batches):
    """The meta device holds no values, so a call that waited for one would fail."""
    from tests.gpu.expert_errors import Mixture
    from workers.kernels.cuda import CudaKernels

    mixture = Mixture(form=form, **MIXTURES[model])
    up, down = (layers * mixture.count for layers in replace(mixture, count=1).weights(dtype, "meta"))
    layer = CudaKernels().experts(mixture.count, up, down, mixture.activation, dtype)
    for tokens in batches:
        layer(*mixture.batch(tokens, dtype, "meta"))


@pytest.mark.parametrize(
    ("card", "model", "form", "dtype"),
    long_except(
        [("sm_90", "qwen3-next", None, torch.bfloat16)],
        [(card, *shape) for card in CARDS for shape in EXPERT_SHAPES],
    ),
    ids=str,
)
def test_experts_fit_the_card_and_compile_nothing_after_one_call(build, card, model, form, dtype):
    first, builds = (
        build(card, launch_experts, model, form, dtype, batches) for batches in ([1], [1, 16, 77, 1024, 8192])
    )
    assert misfits(builds) == []
    assert builds == first
    assert not [each.kernel for each in builds if re.search(r"tf32|\b(atom|red)\.", each.ptx)]
