"""One rank of a transformers model, with Baton's layers swapped in."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from cluster.errors import SetupError
from workers.kernels.interface import AttentionMetadata
from workers.kernels.recording import recordable
from workers.layers.context import BuildContext
from workers.layers.taps import Taps
from workers.models.generic import modules, skeleton
from workers.models.generic.attention import SERVING, build_attention
from workers.models.generic.builder import Builder
from workers.models.generic.delta_net import DeltaNet, is_delta_net
from workers.models.generic.experts import swap_experts
from workers.models.generic.fused_attention import PROJECTIONS, is_fusable
from workers.models.generic.names import StoredNames
from workers.models.generic.skeleton import Foreign
from workers.models.generic.splitting import Block, split_blocks
from workers.models.generic.survey import Survey, is_latent


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a model is to be swapped. A trial settles it, and all ranks come to the same."""

    survey: Survey
    fuses_attention: bool = True
    fuses_mlps: bool = True
    freezes_rope: bool = True
    blocks: tuple[Block, ...] = ()  # the kinds that are split over the ranks
    capturable: bool = False


class TransformersModel:
    def __init__(self, context: BuildContext, recipe: Recipe, *, on_trial: bool = False) -> None:
        survey, reader = recipe.survey, context.reader
        self.hidden_size, self.capturable = survey.hidden_size, recipe.capturable
        self._model = model = skeleton.build(context.spec.whole_config, reader.dtype, reader.device)
        names = StoredNames(model, reader.weights)
        context.reader = replace(reader, weights=names.weights)
        blocks = split_blocks(model, survey, context.spec, context.shard, recipe.blocks)
        self._builder = Builder(
            context=context, survey=survey, names=names, blocks=blocks, splits_all=not on_trial
        )
        self._recipe, self._step, decoder = recipe, self._builder.step, skeleton.decoder_of(model)
        self._in_decoder = set(decoder.modules())
        self._float32_names = [re.compile(pattern) for pattern in model._keep_in_fp32_modules_strict or ()]
        self._swapped = self._swap_vocabulary()
        self._fused: set[str] = set()
        self._swap("", model)
        self._attention = build_attention(self._builder, model, self._fused)
        skeleton.use_attention(model, SERVING)
        if recipe.freezes_rope:
            skeleton.freeze_rope(model)

        # The outer model keeps only what it does to hidden states: its head, and any scale or cap after that.
        self._decode = decoder.forward
        # That warning reads the token ids on the host.
        decoder.warn_if_padding_and_no_attention_mask = lambda *_: None  # type: ignore[method-assign]
        body = model.get_submodule(survey.body)
        body.forward = lambda *_, inputs_embeds, **__: survey.body_output(last_hidden_state=inputs_embeds)

    def forward(
        self, token_ids: Tensor, metadata: AttentionMetadata, cache: Sequence[Tensor], rows: Tensor | None
    ) -> Tensor:
        return _forward(token_ids, metadata, rows, partial(self._hidden_states, cache=cache))

    def _hidden_states(
        self, token_ids: Tensor, metadata: AttentionMetadata, cache: Sequence[Tensor]
    ) -> Tensor:
        step = self._step
        step.metadata, step.cache, step.attention = metadata, cache, iter(self._attention)
        step.rotations = {}
        ids, positions = token_ids.long().unsqueeze(1), metadata.positions.long().unsqueeze(1)
        with torch.inference_mode():
            output = self._decode(input_ids=ids, position_ids=positions, use_cache=False)
        return output.last_hidden_state[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        with torch.no_grad():
            return self._model(inputs_embeds=hidden.unsqueeze(0), use_cache=False).logits[0]

    def tap(self, taps: Taps) -> None:
        def keep(index: int, _: nn.Module, args: tuple, kwargs: dict) -> None:
            hidden = args[0] if args else kwargs["hidden_states"]
            taps.keep(index, hidden.view(-1, taps.states.shape[2]))

        spec, children = self._builder.context.spec, skeleton.decoder_of(self._model).children()
        lists = [each for each in children if isinstance(each, nn.ModuleList) and len(each) == spec.layers]
        if len(lists) != 1:
            raise SetupError(f"{spec.config.model_type} has no plain list of layers for a head to read")
        for index in taps.layers:
            lists[0][index].register_forward_pre_hook(partial(keep, index), with_kwargs=True)

    def _swap_vocabulary(self) -> set[nn.Module]:
        """The largest tensors load first, so that their temporary copies do not add to the peak."""
        model, builder = self._model, self._builder
        names = {module: name for name, module in model.named_modules()}
        table, head = skeleton.decoder_of(model).get_input_embeddings(), model.get_output_embeddings()
        is_tied = model.all_tied_weights_keys.get(f"{names[head]}.weight") is not None
        self._head_bias = model.all_tied_weights_keys.get(f"{names[head]}.bias")  # its other name, if any
        self.embedding = modules.swap_embedding(builder, names[table], table)  # type: ignore[arg-type]
        modules.swap_head(builder, names[head], head, self.embedding if is_tied else None)
        return {table, head}

    def _swap(self, name: str, module: Foreign) -> None:
        builder, called = self._builder, self._builder.survey.called
        children = dict(module.named_children())
        if module in self._swapped:
            return
        self._swapped.add(module)
        is_linear = type(module) in skeleton.LINEAR_TYPES
        # Some families keep their router in float32, so it stays their own.
        if name in called and is_linear and module.weight.dtype == builder.context.reader.dtype:
            modules.swap_linear(builder, name, module)
        elif name in called and skeleton.is_experts(module):
            swap_experts(builder, name, module)
            return
        elif name in called and is_delta_net(module):
            module.forward, children = DeltaNet(builder, name, module), {"norm": module.norm}
        elif name in called and self._recipe.fuses_mlps and modules.is_gated_mlp(module):
            modules.swap_gated_mlp(builder, name, module)
            return
        elif name in called or module in self._in_decoder:  # A vision tower is neither.
            self._load_tensors(name, module)
        if self._recipe.fuses_attention and is_fusable(builder, name, module):
            self._fused.add(name)
            children = {key: child for key, child in children.items() if key not in PROJECTIONS}
        if is_latent(module):
            del children["kv_b_proj"]
        for child_name, child in children.items():
            self._swap(f"{name}.{child_name}".removeprefix("."), child)

    def _load_tensors(self, name: str, module: nn.Module) -> None:
        for own_name, like in list(skeleton.stored_tensors(module)):
            whole_name = f"{name}.{own_name}".removeprefix(".")
            if whole_name == self._head_bias:
                continue
            in_float32 = any(pattern.search(whole_name) for pattern in self._float32_names)
            skeleton.set_tensor(
                module, own_name, modules.load_tensor(self._builder, whole_name, like, in_float32=in_float32)
            )
        if name in self._builder.survey.rms_norms:
            modules.swap_rms_norm(self._builder, name, module)


@recordable
def _forward(
    token_ids: Tensor, metadata: AttentionMetadata, rows: Tensor | None, run: Callable[..., Tensor]
) -> Tensor:
    """One operation to a recording, since transformers' code needs real tensors."""
    hidden = run(token_ids, metadata)
    return hidden if rows is None else hidden.index_select(0, rows)
