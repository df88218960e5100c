"""The CUDA back end, in Triton.

Once a model has loaded, nothing here waits for the device or tunes itself, and no size of batch needs a
new kernel. Launches go to the calling thread's current device and stream. Inside a (page, head) tile of the
cache the order is `[page_size, head_dim]`.

With `TRITON_INTERPRET=1` set before Triton is imported, the same kernels run on CPU tensors.
"""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from workers.kernels.cuda import attention, delta, encoder, experts, paging, rowwise
from workers.kernels.cuda.linear import quantized_linear
from workers.kernels.interface import Forward, Linear


class CudaKernels:
    name = "cuda-triton"

    quantized_linear = staticmethod(quantized_linear)
    experts = staticmethod(experts.experts)
    add_rms_norm = staticmethod(rowwise.add_rms_norm)
    add_layer_norm = staticmethod(encoder.add_layer_norm)
    silu_mul = staticmethod(rowwise.silu_mul)
    rope_and_store = staticmethod(paging.rope_and_store)
    store = staticmethod(paging.store)
    latent_attention = staticmethod(attention.latent_attention)
    attention = staticmethod(attention.attention)
    encoder_attention = staticmethod(encoder.encoder_attention)
    gated_delta = staticmethod(delta.gated_delta)
    gather = staticmethod(paging.gather)
    scatter = staticmethod(paging.scatter)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return partial(F.linear, weight=weight, bias=bias)

    def gated_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return lambda x: self.silu_mul(F.linear(x, weight, bias))

    def with_gelu(self, linear: Linear) -> Linear:
        return lambda x: F.gelu(linear(x))

    def record(self, forward: Forward) -> Forward:
        return forward  # The runner's CUDA graphs already remove the cost of separate calls.

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)
