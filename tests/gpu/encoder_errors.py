"""Runs an encoder's Triton kernels beside the reference kernels, which get the same inputs in float32."""

import torch

from tests.gpu.emulation import emulated_card
from tests.gpu.kernel_errors import TOLERANCE, Case, make_metadata, row_error
from workers.kernels.cuda import CudaKernels
from workers.kernels.reference import ReferenceKernels


def encoder_faults(lengths, heads, dim, dtype, device):
    """The errors that are beyond the tolerance, by kernel."""
    torch.manual_seed(0)
    metadata, _ = make_metadata(Case([(length, length) for length in lengths]), device)
    tokens, width = sum(lengths), heads * dim
    shapes = (tokens, 3 * width), (tokens, width), (tokens, width), (width,), (width,)
    given = [torch.randn(shape, device=device).to(dtype) for shape in shapes]

    def run(kernels, qkv, residual, *rest):
        normed = kernels.add_layer_norm(residual, *rest, 1e-12)
        return {
            "attention": kernels.encoder_attention(qkv, heads, metadata),
            "norm": normed,
            "residual": residual,
        }

    expected = run(ReferenceKernels(), *(each.to(torch.float32, copy=True) for each in given))
    with emulated_card(90):
        found = run(CudaKernels(), *given)
    errors = {name: row_error(found[name], expected[name]) for name in expected}
    return {name: error for name, error in errors.items() if not error <= TOLERANCE[dtype]}
