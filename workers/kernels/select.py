"""Choosing the kernels and the number type that suit a device."""

import os

import torch

from cluster.errors import SetupError
from workers.kernels.interface import Kernels
from workers.kernels.reference import ReferenceKernels

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CACHE_DTYPES = DTYPES | {"float8_e4m3fn": torch.float8_e4m3fn}
CPU_BFLOAT16_FEATURES = ("avx512_bf16", "amx_bf16", "bf16")


def select_kernels(device: torch.device) -> Kernels:
    forced = os.environ.get("BATON_KERNELS", "")
    if forced == ReferenceKernels.name:
        return ReferenceKernels()
    if forced:
        raise SetupError(f"BATON_KERNELS is {forced!r}; it must be {ReferenceKernels.name!r} or unset")
    if device.type == "cuda":
        from workers.kernels.cuda import CudaKernels

        return CudaKernels()
    try:
        from workers.kernels.cpu import CpuKernels
    except ImportError:  # Installed without a compiler.
        return ReferenceKernels()
    return CpuKernels()


def resolve_dtype(name: str, device: torch.device, *, quantized: bool) -> torch.dtype:
    """`auto` is bfloat16 where the hardware computes in it, else float16 on a GPU and float32 on a CPU.

    A `quantized` model gets bfloat16 wherever the C kernels run. In float32 they would keep to exact products
    instead of integer ones, and the embedding and the KV cache would take twice the memory.
    """
    if name in DTYPES:
        return DTYPES[name]
    if name != "auto":
        raise SetupError(f"dtype {name!r} is not one of auto, {', '.join(DTYPES)}")
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    if quantized and not isinstance(select_kernels(device), ReferenceKernels):
        return torch.bfloat16
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if any(features.get(name) for name in CPU_BFLOAT16_FEATURES) else torch.float32
