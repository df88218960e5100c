"""The CPU back end: checks tensors, then hands their addresses to the compiled kernels in `native/`.

The C code trusts the sizes that it is given and checks the indices that it reads, so every tensor passes
through `_address`. Importing this module raises ImportError where the extension was not built.
"""

import ctypes
import importlib
import os
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, get_num_threads

from cluster.errors import SetupError
from workers.kernels.interface import HeadNorm, Layout, Linear

_native = importlib.import_module("workers.kernels._native")

PAGE_SIZE = 16
MAX_HEAD_DIM = 1024  # A task keeps its queries and sums on the stack.
_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def runnable_isas() -> list[str]:
    """The builds that this processor can run, slowest first."""
    return [name for name, _ in _native.BUILDS]


class CpuKernels:
    """See `Kernels`. `isa` defaults to BATON_CPU_ISA, and then to the best that the processor has."""

    def __init__(self, isa: str | None = None) -> None:
        isas = runnable_isas()
        isa = isa or os.environ.get("BATON_CPU_ISA") or isas[-1]
        if isa not in isas:
            raise SetupError(f"BATON_CPU_ISA is {isa!r}, but this processor runs only {', '.join(isas)}")
        self.name = f"cpu-{isa}"
        self._build = isas.index(isa)
        has_threads = _share_torch_threads()
        self._prefers_blas = isa == "portable" or not has_threads
        self._prefers_onednn = isa == "avx512" and _native.HAS_BFLOAT16 and onednn_has_bfloat16()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if weight.dtype == torch.bfloat16 and self._prefers_onednn:
            return onednn_linear(weight, bias)
        if weight.dtype == torch.float32 and self._prefers_blas:
            return partial(F.linear, weight=weight, bias=bias)
        return self.packed_linear(weight, bias)

    def packed_linear(self, weight: Tensor, bias: Tensor | None) -> "PackedLinear":
        return PackedLinear(self._build, weight, bias)

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        dtype = residual.dtype
        rows, width = shape = residual.shape
        out = torch.empty_like(residual)
        _native.add_rms_norm(
            self._build,
            get_num_threads(),
            _address("residual", residual, dtype, shape),
            0 if update is None else _address("update", update, dtype, shape),
            _address("weight", weight, dtype, (width,)),
            out.data_ptr(),
            _type_code(dtype),
            rows,
            width,
            float(eps),
        )
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        dtype = gate_up.dtype
        rows, both = gate_up.shape
        width = both // 2
        source = _address("gate_up", gate_up, dtype, (rows, 2 * width))
        out = gate_up.new_empty(rows, width)
        _native.silu_mul(
            self._build, get_num_threads(), source, out.data_ptr(), _type_code(dtype), rows, width
        )
        return out

    def rope_and_store(
        self, qkv: Tensor, cos_sin: Tensor, norm: HeadNorm | None, layer_cache: Tensor, layout: Layout
    ) -> Tensor:
        *_, kv_heads, dim = cache = _cache_fields(layer_cache, ())
        dtype = layer_cache.dtype
        tokens, width = qkv.shape
        heads = max(width // dim - 2 * kv_heads, 1)
        max_positions = cos_sin.shape[0]
        queries = qkv.new_empty(tokens, heads, dim)
        _native.rope_and_store(
            self._build,
            get_num_threads(),
            *cache,
            _address("qkv", qkv, dtype, (tokens, (heads + 2 * kv_heads) * dim)),
            0 if norm is None else _address("query_weight", norm.query_weight, dtype, (dim,)),
            0 if norm is None else _address("key_weight", norm.key_weight, dtype, (dim,)),
            _address("cos_sin", cos_sin, torch.float32, (max_positions, dim)),
            _address("positions", layout.positions, torch.int32, (tokens,)),
            _address("slots", layout.slots, torch.int32, (tokens,)),
            queries.data_ptr(),
            tokens,
            heads,
            max_positions,
            0.0 if norm is None else float(norm.eps),
        )
        return queries

    def attention(self, queries: Tensor, layer_cache: Tensor, layout: Layout, window: int) -> Tensor:
        *_, kv_heads, dim = cache = _cache_fields(layer_cache, ())
        tokens, heads, _ = queries.shape
        if heads % kv_heads or window < 0:
            raise ValueError(
                f"cannot attend with {heads} heads, {kv_heads} KV heads and a window of {window}"
            )
        table = layout.page_table
        sequences, table_width = table.shape
        row_stride, page_stride = table.stride()
        if table.dtype is not torch.int32 or not table.is_cpu or (page_stride != 1 and table_width > 1):
            raise ValueError("page_table must be an int32 CPU tensor with contiguous rows")
        out = queries.new_empty(tokens, heads * dim)
        _native.attention(
            self._build,
            get_num_threads(),
            *cache,
            _address("queries", queries, layer_cache.dtype, (tokens, heads, dim)),
            out.data_ptr(),
            tokens,
            heads,
            int(window),
            _address("query_starts", layout.query_starts, torch.int32, (sequences + 1,)),
            _address("context_lens", layout.context_lens, torch.int32, (sequences,)),
            table.data_ptr(),
            sequences,
            table_width,
            row_stride,
        )
        return out

    def gather(self, cache: Tensor, slots: Tensor, out: Tensor) -> None:
        self._transfer(cache, slots, out, 0, cache.shape[3], to_cache=False)

    def scatter(self, cache: Tensor, slots: Tensor, first_head: int, kv: Tensor) -> None:
        self._transfer(cache, slots, kv.contiguous(), int(first_head), len(kv), to_cache=True)

    def _transfer(
        self, cache: Tensor, slots: Tensor, wire: Tensor, first_head: int, heads: int, to_cache: bool
    ) -> None:
        layers, tokens = len(cache), len(slots)
        *_, kv_heads, dim = fields = _cache_fields(cache, (layers,))
        if not 0 <= first_head <= kv_heads - heads:
            raise ValueError(f"{heads} heads from head {first_head} on do not fit a cache of {kv_heads}")
        _native.transfer(
            self._build,
            1,  # A link's thread would get an OpenMP team of its own, which would fight the engine's.
            *fields,
            _address("slots", slots, torch.int32, (tokens,)),
            _address("the wire's KV", wire, cache.dtype, (heads, layers, 2, tokens, dim)),
            tokens,
            layers,
            first_head,
            heads,
            to_cache,
        )


class PackedLinear:
    """A linear layer that owns a packed copy of its weight.

    Float32 weights that bfloat16 holds exactly are packed as bfloat16: half the traffic, the same results.
    """

    def __init__(self, build: int, weight: Tensor, bias: Tensor | None) -> None:
        weight = weight.detach().contiguous()
        self._build, self._dtype, self._type = build, weight.dtype, _type_code(weight.dtype)
        self._outputs, self._inputs = weight.shape
        source = _address("weight", weight, weight.dtype, (self._outputs, self._inputs))
        padded = self._outputs + -self._outputs % _native.BUILDS[build][1]
        packed_dtype = torch.bfloat16 if _fits_bfloat16(weight) else weight.dtype
        self.packed = weight.new_empty(padded * self._inputs, dtype=packed_dtype)
        self._packed_type = _type_code(packed_dtype)
        self._bias = None
        if bias is not None:
            self._bias = weight.new_zeros(padded, dtype=torch.float32)
            self._bias[: self._outputs] = bias.detach()
        _native.pack(
            build,
            get_num_threads(),
            source,
            self.packed.data_ptr(),
            self._type,
            self._packed_type,
            *weight.shape,
        )

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        out = x.new_empty(rows, self._outputs)
        _native.linear(
            self._build,
            get_num_threads(),
            _address("x", x, self._dtype, (rows, self._inputs)),
            self.packed.data_ptr(),
            0 if self._bias is None else self._bias.data_ptr(),
            out.data_ptr(),
            self._type,
            self._packed_type,
            rows,
            self._outputs,
            self._inputs,
        )
        return out


def onednn_has_bfloat16() -> bool:
    """The processor's flags do not settle it: torch may lack oneDNN, and ONEDNN_MAX_CPU_ISA may limit it."""
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """A linear layer on oneDNN's prepacked weights, which can use AVX512-BF16 and AMX."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 16)  # rows expected
    multiply = torch.ops.mkldnn._linear_pointwise.default
    outputs = len(weight)
    return lambda x: multiply(x, packed, bias, "none", [], "") if x.shape[0] else x.new_empty(0, outputs)


def _share_torch_threads() -> bool:
    """Lends the kernels the OpenMP runtime that torch has loaded, if it has one."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is not None:
        _native.use_openmp(ctypes.cast(entry, ctypes.c_void_p).value)
    return entry is not None


def _fits_bfloat16(weight: Tensor) -> bool:
    if weight.dtype != torch.float32:
        return False
    low_halves = weight.view(torch.int16).numpy()[:, ::2]
    return not low_halves.any()


def _type_code(dtype: torch.dtype) -> int:
    if dtype not in _TYPES:
        raise ValueError(f"the CPU kernels take float32, bfloat16 and float16, not {dtype}")
    return _TYPES[dtype]


def _address(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous():
        return tensor.data_ptr()
    raise ValueError(
        f"{name} must be a contiguous CPU tensor of {dtype} and shape {tuple(shape)}; got {tensor.dtype}, "
        f"shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
    )


def _cache_fields(cache: Tensor, layers: tuple[int, ...]) -> tuple[int, int, int, int, int]:
    """The fields of the C `Cache`: address, type, pages, KV heads and head size."""
    *_, pages, kv_heads, page_size, dim = cache.shape
    if page_size != PAGE_SIZE or dim % 2 or not 0 < dim <= MAX_HEAD_DIM:
        raise SetupError(
            f"the CPU kernels need pages of {PAGE_SIZE} tokens and an even head size up to {MAX_HEAD_DIM}, "
            f"not {page_size} and {dim}"
        )
    dtype = cache.dtype
    address = _address("the cache", cache, dtype, (*layers, 2, pages, kv_heads, PAGE_SIZE, dim))
    return address, _type_code(dtype), pages, kv_heads, dim
