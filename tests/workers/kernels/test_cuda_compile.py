"""Builds every kernel for an H100, through the launchers, at the shapes of real models. No GPU is needed."""

import importlib.util
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from workers.kernels.interface import AttentionMetadata, HeadNorm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed"),
]

H100_SHARED_BYTES = 227 * 1024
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
}


@dataclass
class Build:
    kernel: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    ptx: str


def launch_all(decodes, chunks, hidden, mlp, heads, kv_heads, window=0, head_norm=False, dim=128, dtype=None):
    from workers.kernels.cuda import CudaKernels

    def empty(*shape, dtype=dtype or torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def ints(*shape):  # at any alignment, like slices of one upload
        return empty(1 + len(chunks), *shape, dtype=torch.int32)[-1]

    kernels, tokens, sequences = CudaKernels(), decodes + sum(chunks), decodes + len(chunks)
    table = ints(sequences, tokens)
    metadata = AttentionMetadata(
        ints(tokens), ints(tokens), ints(sequences + 1), ints(sequences), table, decodes, tokens
    )
    cache = empty(32, 2, 20_000, kv_heads, 16, dim)
    norm = HeadNorm(empty(dim), empty(dim), 1e-6) if head_norm else None
    qkv, cos_sin = empty(tokens, (heads + 2 * kv_heads) * dim), empty(8192, dim, dtype=torch.float32)
    kernels.add_rms_norm(empty(tokens, hidden), None, empty(hidden), 1e-5)
    kernels.add_rms_norm(empty(tokens, hidden), empty(tokens, hidden), empty(hidden), 1e-5)
    kernels.attention(
        kernels.rope_and_store(qkv, cos_sin, norm, cache[1], metadata), cache[1], metadata, window
    )
    kernels.silu_mul(empty(tokens, 2 * mlp))
    kernels.gather(cache, ints(tokens), empty(kv_heads, 32, 2, tokens, dim))
    kernels.scatter(cache, ints(tokens), len(chunks) % kv_heads, empty(1, 32, 2, tokens, dim))


def build(model):
    """Every distinct binary that batches of many shapes ask for. Runs in a process with no real driver."""
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton.backends.compiler import GPUTarget

    from workers.kernels.cuda import tiling

    binaries = {}

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
            binaries[binary.hash] = binary

        return launch

    triton.JITFunction.__getitem__ = compile_only
    tiling.card_of = lambda device: tiling.Card(132, H100_SHARED_BYTES)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    for decodes, chunks in [(1, []), (16, []), (256, []), (0, [2048]), (1, [2]), (3, [5, 33, 700])]:
        launch_all(decodes, chunks, **model)
    return [describe(binary, triton.knobs.nvidia.cuobjdump.path) for binary in binaries.values()]


def describe(binary, cuobjdump):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([cuobjdump, "--dump-resource-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Build(binary.name, binary.metadata.shared, registers, stack, binary.asm["ptx"])


@pytest.fixture(scope="module")
def compiler():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda model: process.submit(build, model).result()


@pytest.fixture(scope="module", params=MODELS)
def builds(request, compiler):
    return compiler(MODELS[request.param])


def test_no_batch_shape_compiles_a_kernel_again(builds):
    twice = ["add_rms_norm", "copy"]  # with and without an update; to and from the wire
    once = ["decode", "merge", "prefill", "rope_and_store", "silu_mul"]
    assert sorted(each.kernel.removesuffix("_kernel") for each in builds) == sorted(2 * twice + once)


def test_kernels_fit_the_card_without_spilling(builds):
    for each in builds:
        assert each.shared_bytes <= H100_SHARED_BYTES, each.kernel
        assert each.spilled_bytes == 0, each.kernel


def test_attention_prefetches_pages_and_uses_the_matrix_units(builds):
    ptx = {each.kernel: each.ptx for each in builds}
    assert "wgmma.mma_async" in ptx["prefill_kernel"]
    assert "mma.sync" in ptx["decode_kernel"]
    for kernel in ("prefill_kernel", "decode_kernel"):
        assert re.search(r"cp\.async\.cg\.shared\.global .* 0x10", ptx[kernel]), "no 16-byte prefetch"


def test_float32_is_not_rounded_to_tf32(compiler):
    for each in compiler(
        {"hidden": 576, "mlp": 1536, "heads": 9, "kv_heads": 3, "dim": 64, "dtype": torch.float32}
    ):
        assert each.shared_bytes <= H100_SHARED_BYTES, each.kernel
        assert "tf32" not in each.ptx, each.kernel
