"""Compiles Triton kernels for real cards with no GPU present, and asks ptxas what they use.

    with compiler() as build:
        builds = build("sm_80", launch, *arguments)

`launch` is a module-level function that calls the kernels' launchers on meta tensors. It runs in a process
where a launch only compiles.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

# An A100, an L40S and an H100: compute capability, processors, and the shared bytes of one program.
CARDS = {"sm_80": (80, 108, 163 * 1024), "sm_89": (89, 142, 99 * 1024), "sm_90": (90, 132, 227 * 1024)}


@dataclass
class Build:
    kernel: str
    card: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    ptx: str


def misfits(builds):
    """A line for each binary that spills registers or needs more shared memory than its card has."""
    return [
        f"{each.kernel} on {each.card}: {each.spilled_bytes} bytes spilled, {each.shared_bytes} shared"
        for each in builds
        if each.spilled_bytes or each.shared_bytes > CARDS[each.card][2]
    ]


@contextmanager
def compiler():
    """Yields `build(card, launch, *arguments)`, which returns a `Build` for each distinct binary."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda *arguments: process.submit(_build, *arguments).result()


def _build(card, launch, *arguments):
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton.backends.compiler import GPUTarget

    from workers.kernels.cuda import tiling

    (capability, processors, shared_bytes), binaries = CARDS[card], {}

    def compile_only(kernel, grid):
        def compile_kernel(*arguments, **options):
            binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
            binaries[binary.hash] = binary

        return compile_kernel

    triton.JITFunction.__getitem__ = compile_only
    tiling.card_of = lambda device: tiling.Card(processors, shared_bytes, capability)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # Triton remembers a target for each device.
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    launch(*arguments)
    return [_describe(binary, card, triton.knobs.nvidia.cuobjdump.path) for binary in binaries.values()]


def _describe(binary, card, cuobjdump):
    """ptxas records a kernel's registers and stack in the binary. Triton uses the stack only to spill."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([cuobjdump, "--dump-resource-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Build(binary.name, card, binary.metadata.shared, registers, stack, binary.asm["ptx"])
