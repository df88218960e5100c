"""Checking, with no weights, that the swapped model computes what transformers' own does.

The swapped model runs the survey's tokens as Baton serves them: in two chunks, through a paged cache. Its
linear layers and experts give the survey's answers, and compare their inputs with the survey's. A model that
mixes tokens or counts positions in a way of its own gives some layer another input, and is refused. The same
check on one rank's slices tells which kinds of block may be split.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product

import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from cluster.config.settings import PAGE_SIZE
from cluster.errors import SetupError
from cluster.model.quantization import HEAD
from cluster.model.sharding import shard_of
from cluster.model.spec import ModelSpec
from workers.kernels.interface import AttentionMetadata, Experts, Linear
from workers.kernels.reference import ReferenceKernels
from workers.kv_cache.tensors import KvCache
from workers.layers.context import BuildContext, Expert
from workers.layers.linear import Axis, Projection
from workers.layers.weights import WeightReader, WeightSlice
from workers.models.generic import skeleton
from workers.models.generic.model import Recipe, TransformersModel
from workers.models.generic.skeleton import Foreign
from workers.models.generic.splitting import Block
from workers.models.generic.survey import (
    TOKEN_IDS,
    Evidence,
    MadeUpWeights,
    Mismatch,
    Recording,
    Survey,
    answer,
    survey_model,
)

CPU = torch.device("cpu")
CHUNKS = slice(0, 3), slice(3, len(TOKEN_IDS))
TOLERANCE = 2e-4  # of a row's length
SPLITS: list[tuple[Block, ...]] = [("attention", "mlp"), ("mlp",), ("attention",)]


def recipe_for(spec: ModelSpec, tp: int) -> Recipe:
    """Raises if the model cannot be served."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would warn of slow kernels that only the survey uses.
    try:
        return _recipe_for(replace(spec, quantization=None, kv_cache_dtype="auto", pooling=None), tp)
    finally:
        transformers.logging.set_verbosity(verbosity)


@lru_cache(maxsize=8)
def _recipe_for(spec: ModelSpec, tp: int) -> Recipe:
    try:
        survey, evidence = survey_model(spec)
        if not survey.body:
            raise Mismatch("it has no decoder that gives hidden states")
        recipes = [  # Each does without one more shortcut.
            Recipe(survey=survey),
            Recipe(survey=survey, fuses_attention=False),
            Recipe(survey=survey, fuses_attention=False, fuses_mlps=False),
            Recipe(survey=survey, fuses_attention=False, fuses_mlps=False, freezes_rope=False),
        ]
        recipe = _first_to_pass(spec, evidence, 1, recipes)
    except SetupError:
        raise
    except Mismatch as error:
        raise skeleton.refusal(spec.whole_config.model_type, str(error)) from None
    except Exception as error:  # A family's own code may raise anything.
        reason = f"its code raised {type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise skeleton.refusal(spec.whole_config.model_type, reason) from None
    if tp == 1:
        return recipe
    try:
        return _first_to_pass(spec, evidence, tp, [replace(recipe, blocks=blocks) for blocks in SPLITS])
    except SetupError:
        raise
    except Exception:  # With no blocks, each layer's result is gathered, which suits every model.
        return recipe


def _first_to_pass(spec: ModelSpec, evidence: Evidence, tp: int, recipes: list[Recipe]) -> Recipe:
    try:
        return replace(recipes[0], capturable=_run(spec, recipes[0], evidence, tp))
    except Exception:
        if len(recipes) == 1:
            raise
    return _first_to_pass(spec, evidence, tp, recipes[1:])


def _run(spec: ModelSpec, recipe: Recipe, evidence: Evidence, tp: int) -> bool:
    """Runs the last of `tp` ranks. Returns whether a CUDA graph could hold it."""
    context = _TrialContext(
        spec=spec,
        shard=replace(shard_of(spec, tp - 1, tp), vocab=range(spec.vocab_size)),
        group=None,
        kernels=_UnwatchedKernels(),
        reader=WeightReader(_TrialWeights(evidence.weights), torch.float32, CPU),
        max_positions=PAGE_SIZE,
        weights=evidence.weights,
        recording=evidence.recordings[0],
        survey=recipe.survey,
    )
    model = TransformersModel(context, recipe, on_trial=True)
    cache_spec = context.size().cache
    cache = KvCache(cache_spec, 2, PAGE_SIZE, context.kernels, CPU, [2] * len(cache_spec.retentions))
    watch = _SyncWatch()
    for context.recording, context.rows in product(evidence.recordings, CHUNKS):
        context.calls.clear()
        # Far positions go into the first page all the same.
        places = torch.arange(len(TOKEN_IDS), dtype=torch.int32)[context.rows]
        positions = context.recording.positions[context.rows].int()
        starts, table = torch.tensor([0, len(positions)]).int(), torch.ones(1, 1, dtype=torch.int32)
        metadata = AttentionMetadata(
            positions, places + PAGE_SIZE, starts, places[-1:] + 1, table, 0, len(positions)
        )
        metadata = replace(metadata, sparse=(metadata,) * len(cache_spec.retentions))
        with watch:
            hidden = model.forward(TOKEN_IDS[context.rows], metadata, cache.layers, None)
        _compare(model.logits(hidden), context.recording.logits[context.rows], "its logits")
    return not watch.waits


def _compare(found: Tensor, expected: Tensor, what: str) -> None:
    with _disable_current_modes():
        found, expected = found.double(), expected.double()
        if (
            found.shape != expected.shape
            or not ((found - expected).norm(dim=1) <= TOLERANCE * expected.norm(dim=1)).all()
        ):
            raise Mismatch(f"with paged attention, {what} would differ from transformers'")


@dataclass(kw_only=True)
class _TrialContext(BuildContext):
    weights: MadeUpWeights
    recording: Recording
    survey: Survey
    rows: slice = field(default_factory=lambda: slice(0))  # the tokens of the chunk that is running
    calls: Counter[object] = field(default_factory=Counter)

    def parameter(
        self, name: str, *shape: int, keep: range | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        if name in self.survey.embeddings:
            return self.weights.embedding(*shape)
        return self.weights.tensor(name, shape)

    def linear(self, *projections: Projection, gated: bool = False) -> Linear:
        def stand_in(x: Tensor) -> Tensor:
            out = torch.cat([self._answer(each, x) for each in projections], dim=1)
            return self.kernels.silu_mul(out) if gated else out

        return stand_in

    def tied_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self.linear(Projection(HEAD, Axis.whole(weight.shape[1]), Axis.whole(self.spec.vocab_size)))

    def experts(self, experts: Sequence[Expert], per_token: int, activation: object) -> Experts:
        name = experts[0].down.name.rsplit(".", 2)[0]

        def stand_in(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            call, (wanted, wanted_ids, wanted_weights) = self._next_call(name, name)
            _compare(x, wanted, f"the input of {name}")
            found, expected = [
                x.new_zeros(len(x), len(experts)).scatter_add(1, chosen.long(), share.float())
                for chosen, share in ((ids, weights), (wanted_ids, wanted_weights))
            ]
            _compare(found, expected, f"the routing of {name}")
            return answer(name, call, x.shape[1])[self.rows]

        return stand_in

    def _answer(self, projection: Projection, x: Tensor) -> Tensor:
        name = self.survey.head if projection.name == HEAD else projection.name
        call, [wanted] = self._next_call(name, projection)
        inputs, outputs = projection.inputs.keep, projection.outputs.keep
        _compare(x, wanted[:, inputs.start : inputs.stop], f"the input of {name}")
        with _disable_current_modes():
            return answer(name, call, projection.outputs.size)[self.rows, outputs.start : outputs.stop]

    def _next_call(self, name: str, caller: object) -> tuple[int, list[Tensor]]:
        call = self.calls[caller]
        self.calls[caller] += 1
        return call, [each[self.rows] for each in self.recording.inputs[name][call]]


@dataclass
class _TrialWeights:
    weights: MadeUpWeights

    def __contains__(self, name: str) -> bool:
        return False

    def fill(self, out: Tensor, wanted: WeightSlice) -> None:
        kept = tuple(slice(keep.start, keep.stop) for keep in wanted.kept)
        out.copy_(self.weights.tensor(wanted.name, wanted.shape)[kept])

    def whole(self, name: str) -> Tensor:
        raise KeyError(name)


def _unwatched(kernel: Callable[..., Foreign]) -> Callable[..., Foreign]:
    def call(*args: object) -> object:
        with _disable_current_modes():
            return kernel(*args)

    return call


class _UnwatchedKernels(ReferenceKernels):
    """The reference reads tensors on the host, which the kernels that it stands for do not."""

    store = _unwatched(ReferenceKernels.store)
    attention = _unwatched(ReferenceKernels.attention)
    latent_attention = _unwatched(ReferenceKernels.latent_attention)
    gated_delta = _unwatched(ReferenceKernels.gated_delta)


class _SyncWatch(TorchDispatchMode):
    """Notes whether the model's code reads a tensor on the host, or makes one from the host's numbers."""

    waits = False

    def __torch_dispatch__(
        self, op: Foreign, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        masks = [i for i in args[1] if i is not None and i.dtype == torch.bool] if op in _INDEXING else []
        on_host = torch.Tag.data_dependent_output in op.tags or op is torch.ops.aten.lift_fresh.default
        changes_shape = torch.Tag.dynamic_output_shape in op.tags and op not in _INDEXING
        self.waits |= on_host or changes_shape or bool(masks)
        return op(*args, **kwargs or {})


_INDEXING = torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default
