"""RMSNorm, fused with the residual connection."""

import math

from torch import Tensor

from cluster.errors import SetupError
from workers.kernels.interface import FusingLinear, Linear
from workers.layers.context import BuildContext


class RMSNorm:
    def __init__(self, context: BuildContext, name: str, width: int, eps: float) -> None:
        if not 0 < eps < math.inf:
            raise SetupError(f"rms_norm_eps in config.json must be a positive number, not {eps!r}")
        self.weight, self.eps = context.parameter(f"{name}.weight", width), eps
        self._kernels = context.kernels

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Adds `update` to `residual` in place, and returns the norm of the sum."""
        return self._kernels.add_rms_norm(residual, update, self.weight, self.eps)

    def feed(self, linear: Linear, residual: Tensor, update: Tensor | None) -> Tensor:
        """`linear(self(residual, update))`. If the layer quantises its input, the norm's kernel does that."""
        if isinstance(linear, FusingLinear):
            return linear.after_norm(residual, update, self.weight, self.eps)
        return linear(self(residual, update))
