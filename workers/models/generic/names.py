"""Where a checkpoint keeps the tensors of transformers' modules.

Many families are stored under older names, which transformers' conversion tables translate. Experts are
stored one by one or stacked, and Baton reads a stack through views that make it look like the former.
"""

from collections import defaultdict
from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from cluster.errors import SetupError
from workers.layers.weights import Checkpoint, View, Weights

# What follows a stack's name, and what the same tensor of a single linear layer is called.
STACK_PARTS = {
    "": "weight",
    "_scale_inv": "weight_scale_inv",
    "_bias": "bias",
    "_blocks": "weight_blocks",
    "_scales": "weight_scales",
}
EXPERT_CONVERSIONS = {"MergeModulelist", "Concatenate", "Transpose"}


class StoredNames:
    """Without a checkpoint, as when a model is only measured, every tensor goes by its module's name."""

    def __init__(self, model: PreTrainedModel, weights: Weights) -> None:
        self._views: dict[str, View] = {}
        self._checkpoint = weights.with_views(self._views) if isinstance(weights, Checkpoint) else None
        self.weights = self._checkpoint or weights
        tied = model.all_tied_weights_keys  # A checkpoint may hold either tensor of a pair.
        self._tied = {source: copy for copy, source in tied.items()} | tied
        self._stored: dict[str, str] = {}
        self._converted: dict[str, tuple[WeightConverter, dict[str, list[str]]]] = {}
        self._parts: dict[str, list[str]] = defaultdict(list)  # the tensors of each stored module
        if self._checkpoint:
            self._translate(model, self._checkpoint.names)

    @property
    def has_checkpoint(self) -> bool:
        return self._checkpoint is not None

    def tensor(self, name: str) -> str:
        if name in self._converted:
            steps = " and ".join(type(step).__name__ for step in self._converted[name][0].operations)
            raise SetupError(
                f"the checkpoint's layout of {name} needs transformers' {steps}, which Baton does not do: "
                "load the model with transformers, and save it with save_original_format=False"
            )
        return self._stored.get(name) or self._stored.get(self._tied.get(name, name), name)

    def module(self, name: str) -> str:
        """The stored name of a linear layer or an embedding."""
        return self.tensor(f"{name}.weight").removesuffix(".weight")

    def is_unquantized(self, stored: str) -> bool:
        """Checkpoints often leave out of their lists some small layers that they did not quantise."""
        return self._checkpoint is not None and self._checkpoint.is_float(f"{stored}.weight")

    def transpose(self, stored: str) -> None:
        self._views[f"{stored}.weight"] = View(f"{stored}.weight", Tensor.t)

    def flatten(self, stored: str) -> None:
        self._views[stored] = View(stored, Tensor.flatten)

    def alias(self, alias: str, name: str) -> None:
        """Makes the tensors of the linear layer `name` known by another."""
        stored = self._stored.get(f"{name}.weight", name).removesuffix(".weight")
        self._views |= {f"{alias}.{part}": View(f"{stored}.{part}") for part in self._parts[stored]}
        if self._checkpoint and (bias := self.tensor(f"{name}.bias")) in self._checkpoint:
            self._views[f"{alias}.bias"] = View(bias)

    def experts(self, name: str, module: nn.Module, stack: str, pieces: list[str]) -> list[list[str]]:
        """For each expert, the stored names of the linear layers that make up its matrix in a stack."""
        like: Tensor = getattr(module, stack)
        converter, sources = self._converted.get(f"{name}.{stack}", (None, {}))
        steps = {type(step).__name__: step for step in converter.operations} if converter else {}
        if steps.keys() - EXPERT_CONVERSIONS or ("MergeModulelist" in steps and "Transpose" in steps):
            self.tensor(f"{name}.{stack}")
        if converter and "MergeModulelist" in steps:
            columns = [sorted(sources[pattern], key=dot_natural_key) for pattern in converter.source_patterns]
            if [len(column) for column in columns] != [len(like)] * len(pieces):
                raise SetupError(f"the checkpoint does not have the {len(like)} experts of {name}.{stack}")
            return [[each.removesuffix(".weight") for each in row] for row in zip(*columns, strict=True)]

        stored = next(iter(sources.values()))[0] if sources else self._stored.get(f"{name}.{stack}")
        stored = stored or self._stored.get(f"{name}.{stack}_blocks", f"{name}.{stack}").removesuffix(
            "_blocks"
        )
        # transformers turns some stacks round only if their shape is not already the module's.
        turn = steps.get("Transpose")
        shape = tuple(like.shape) if getattr(turn, "check_dims", False) else None
        names = [[f"{name}.{expert}.{piece}" for piece in pieces] for expert in range(len(like))]
        for suffix, part in STACK_PARTS.items():
            if self._checkpoint is None or stored + suffix not in self._checkpoint:
                continue
            is_matrix = suffix in ("", "_scale_inv")
            turned = is_matrix and bool(module.is_transposed) != bool(turn)
            for expert, row in enumerate(names):
                for piece, each in enumerate(row):
                    select = partial(_piece, expert, piece, len(row), turned, None if suffix else shape)
                    self._views[f"{each}.{part}"] = View(stored + suffix, select)
        return names

    def _translate(self, model: PreTrainedModel, names: list[str]) -> None:
        conversions, own = get_model_conversion_mapping(model), model.state_dict()
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        for name in names:
            module, _, part = name.rpartition(".")
            self._parts[module].append(part)
        # A quantised layer may have no tensor called weight, but is found under that name all the same.
        for name in dict.fromkeys([*(f"{module}.weight" for module in self._parts), *names]):
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
            if target not in own and name in own:
                target, pattern = name, None
            if pattern is None:
                self._stored[target] = name
            elif target in own:
                converter = next(each for each in converters if pattern in each.source_patterns)
                self._converted.setdefault(target, (converter, defaultdict(list)))[1][pattern].append(name)
                for other in converter.target_patterns[1:]:
                    self._converted[target.replace(converter.target_patterns[0], other)] = converter, {}


def _piece(
    expert: int, piece: int, pieces: int, turned: bool, kept: tuple[int, ...] | None, stack: Tensor
) -> Tensor:
    """One expert's gate or up rows, or all of them. A stack whose shape is `kept` is not turned."""
    matrix = stack[expert]
    return (matrix.t() if turned != (stack.shape == kept) else matrix).chunk(pieces)[piece]
