"""What every swap of one of transformers' modules for Baton's needs."""

from dataclasses import dataclass, field

from cluster.model.quantization import HEAD
from workers.layers.context import BuildContext
from workers.layers.linear import Axis, Projection
from workers.models.generic.names import StoredNames
from workers.models.generic.step import Step
from workers.models.generic.survey import Survey

# A layer with fewer outputs than the hidden size over this is a router or a gate. It is cheap and sensitive,
# so it is neither split nor quantised on load.
SMALL_LAYER_RATIO = 8


@dataclass(frozen=True, kw_only=True)
class Builder:
    context: BuildContext
    survey: Survey
    names: StoredNames
    blocks: dict[str, tuple[Axis, Axis]]  # See `split_blocks`.
    splits_all: bool  # whether what lies outside the blocks is split too; a trial has no other ranks to ask
    step: Step = field(default_factory=Step)

    def is_small(self, outputs: int) -> bool:
        return outputs * SMALL_LAYER_RATIO <= self.context.spec.hidden_size

    def projection(self, stored: str, inputs: Axis, outputs: Axis, bias: bool = False) -> Projection:
        scheme = self.context.spec.scheme_of(stored)
        if scheme is None:
            plain = False
        elif scheme.layout == "unquantized":
            is_router = self.is_small(outputs.size) and not stored.endswith(("_proj", HEAD))
            plain = is_router or inputs.size % (scheme.group_size or 2) != 0
        else:
            plain = self.names.is_unquantized(stored)
        return Projection(stored, inputs, outputs, bias, plain=plain)
