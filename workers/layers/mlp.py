"""The gated feed-forward layer."""

from torch import Tensor

from cluster.model.spec import unsupported
from workers.kernels.interface import FusingLinear
from workers.layers.context import BuildContext
from workers.layers.linear import Axis, Projection
from workers.layers.parallel import all_reduce


class GatedMLP:
    """`down(silu(gate(x)) * up(x))`. Each rank holds part of the inner width, and all are summed."""

    def __init__(self, context: BuildContext, name: str, activation: str, *, bias: bool = False) -> None:
        if activation not in ("silu", "swish"):
            raise unsupported("hidden_act", activation, "silu")
        hidden, inner = Axis.whole(context.spec.hidden_size), Axis(context.spec.mlp_size, context.shard.mlp)
        down = context.linear(Projection(f"{name}.down_proj", inner, hidden, bias))
        # A layer that quantises its input takes the activation over, so that one kernel does both.
        self._down = down.after_gate if isinstance(down, FusingLinear) else down
        self.gate_up = context.linear(
            Projection(f"{name}.gate_proj", hidden, inner, bias),
            Projection(f"{name}.up_proj", hidden, inner, bias),
            gated=self._down is down,
        )
        self._group = context.group

    def project(self, inner: Tensor) -> Tensor:
        """The result of `gate_up` `-> [T, hidden]`."""
        return all_reduce(self._down(inner), self._group)
