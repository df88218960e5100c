"""The compiled module, and the checks that every tensor passes on its way there.

The C code trusts the sizes that it is given and checks the indices that it reads. A function named after
fields returns those of the C struct in `native/jobs.h`, in order.
"""

import ctypes
import importlib
from typing import NamedTuple

import torch
from torch import Tensor

from cluster.errors import SetupError
from workers.kernels.interface import UNSCALED, AttentionMetadata, KvScales

native = importlib.import_module("workers.kernels.cpu._native")

PAGE_SIZE = 16
MAX_HEAD_DIM = 1024  # A task keeps its queries and sums on the stack.
MAX_CONVOLVED = 32768  # So it does with the taps of all the channels of one key head.
PAIRS = 3  # The type code of bfloat16 weights that are packed for AVX512-BF16.
_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
CODES = {"fp8": 4, "int8": 5, "int4": 6, "fp4": 7}


class Build(NamedTuple):
    """The kernels, as compiled for one instruction set."""

    name: str
    task_columns: int
    takes_pairs: bool
    takes_amx: bool
    products: int  # a bit for each `Product` that it has


def builds() -> list[Build]:
    """Those that this processor can run, slowest first."""
    return [Build(*build) for build in native.BUILDS]


def share_torch_threads() -> bool:
    """Lends the kernels the OpenMP runtime that torch has loaded, if it has one."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is not None:
        native.use_openmp(ctypes.cast(entry, ctypes.c_void_p).value)
    return entry is not None


def type_code(dtype: torch.dtype) -> int:
    if dtype not in _TYPES:
        raise ValueError(f"the CPU kernels take float32, bfloat16 and float16, not {dtype}")
    return _TYPES[dtype]


def cache_type_code(dtype: torch.dtype) -> int:
    return CODES["fp8"] if dtype is torch.float8_e4m3fn else type_code(dtype)


def address(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous():
        return tensor.data_ptr()
    raise ValueError(
        f"{name} must be a contiguous CPU tensor of {dtype} and shape {tuple(shape)}; got {tensor.dtype}, "
        f"shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
    )


def cache_fields(
    cache: Tensor, layers: tuple[int, ...], scales: KvScales = UNSCALED
) -> tuple[int, int, int, int, int, float, float]:
    *_, pages, kv_heads, page_size, dim = cache.shape
    if page_size != PAGE_SIZE or dim % 2 or not 0 < dim <= MAX_HEAD_DIM:
        raise SetupError(
            f"the CPU kernels need pages of {PAGE_SIZE} tokens and an even head size up to {MAX_HEAD_DIM}, "
            f"not {page_size} and {dim}"
        )
    dtype = cache.dtype
    tiles = address("the cache", cache, dtype, (*layers, 2, pages, kv_heads, PAGE_SIZE, dim))
    return tiles, cache_type_code(dtype), pages, kv_heads, dim, float(scales.key), float(scales.value)


def sequences_fields(metadata: AttentionMetadata) -> tuple[int, ...]:
    table = metadata.page_table
    count, width = table.shape
    row_stride, page_stride = table.stride()
    if table.dtype is not torch.int32 or not table.is_cpu or (page_stride != 1 and width > 1):
        raise ValueError("page_table must be an int32 CPU tensor with contiguous rows")
    return (
        address("query_starts", metadata.query_starts, torch.int32, (count + 1,)),
        address("context_lens", metadata.context_lens, torch.int32, (count,)),
        table.data_ptr(),
        count,
        width,
        row_stride,
    )
