"""Runs the CUDA back end's mixture of experts beside the reference's, which works in float32."""

from dataclasses import dataclass

import torch

from tests.gpu.kernel_errors import TOLERANCE, row_error
from tests.gpu.product_errors import FORMATS, random_weight
from workers.kernels.cuda import CudaKernels
from workers.kernels.interface import LinearWeight
from workers.kernels.reference import ReferenceKernels


@dataclass(frozen=True, slots=True)
class Mixture:
    count: int = 5
    choices: int = 2
    hidden: int = 40
    inner: int = 24
    form: str | None = None  # one of FORMATS, or None for weights of the activations' dtype
    bias: bool = False
    clamped: bool = False  # gpt-oss's activation, whose gates and values alternate, in place of `silu_mul`

    @property
    def activation(self):
        return _clamped_gate if self.clamped else None

    def weights(self, dtype, device):
        """Every expert's first layer, and every expert's second."""

        def layer(outputs, inputs):
            bias = torch.randn(outputs, device=device).to(dtype) / 4 if self.bias else None
            if self.form:
                return LinearWeight(random_weight(FORMATS[self.form], outputs, inputs, device), bias)
            return LinearWeight((torch.randn(outputs, inputs, device=device) / inputs**0.5).to(dtype), bias)

        shapes = (2 * self.inner, self.hidden), (self.hidden, self.inner)
        return [[layer(*shape) for _ in range(self.count)] for shape in shapes]

    def batch(self, tokens, dtype, device):
        """Every token picks expert 1, so that its list is long, and none picks expert 2."""
        scores = torch.rand(tokens, self.count, device=device)
        scores[:, 1], scores[:, 2] = 1, -1
        weights, ids = scores.topk(self.choices)
        return torch.randn(tokens, self.hidden, device=device).to(dtype), ids, weights.softmax(1)


def _clamped_gate(x):
    gate, up = x[:, ::2].float().clamp(max=1), x[:, 1::2].float().clamp(-1, 1)
    return (gate * torch.sigmoid(1.702 * gate) * (up + 1)).to(x.dtype)


def expert_error(mixture, batches, dtype, device):
    """The layer, and its worst `row_error` in units of the tolerance."""
    torch.manual_seed(0)
    up, down = mixture.weights(dtype, device)
    layer = CudaKernels().experts(mixture.count, iter(up), iter(down), mixture.activation, dtype)

    def wide(layers):
        for weight, bias in layers:
            yield LinearWeight(
                weight if mixture.form else weight.float(), None if bias is None else bias.float()
            )

    reference = ReferenceKernels().experts(
        mixture.count, wide(up), wide(down), mixture.activation, torch.float32
    )
    errors = []
    for tokens in batches:
        x, ids, weights = mixture.batch(tokens, dtype, device)
        errors.append(row_error(layer(x, ids, weights), reference(x.float(), ids, weights)))
    return layer, max(errors) / TOLERANCE[dtype]
