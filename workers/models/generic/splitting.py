"""Which part of each linear layer a rank holds.

A block is an attention layer or an MLP whose first layers are split by output and whose last is split by
input, so that one all-reduce ends it. The model's `tp_plan` names them, or else their usual names do.
"""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Literal

from transformers import PreTrainedModel

from cluster.model.sharding import Shard, heads_of, inner_part, kv_heads_of
from cluster.model.spec import ModelSpec
from workers.layers.linear import Axis
from workers.models.generic import skeleton
from workers.models.generic.survey import Survey

Block = Literal["attention", "mlp"]
USUAL_STYLES = dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "c_fc", "fc1"], "colwise")
USUAL_STYLES |= dict.fromkeys(["o_proj", "out_proj", "down_proj", "c_proj", "fc2"], "rowwise")
BY_KV_HEADS = ("k_proj", "v_proj")


def split_blocks(
    model: PreTrainedModel, survey: Survey, spec: ModelSpec, shard: Shard, kinds: Collection[Block]
) -> dict[str, tuple[Axis, Axis]]:
    """The inputs and outputs of every linear layer in a block of these kinds, by its name."""
    decoder, calls = skeleton.decoder_of(model), {call.module: call for call in survey.attention}
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    plan, axes = decoder.config.base_model_tp_plan or {}, {}

    def style(name: str) -> str | None:
        planned = (how for pattern, how in plan.items() if fnmatchcase(name, f"{prefix}.{pattern}"))
        return next(planned, USUAL_STYLES.get(name.rpartition(".")[2]))

    for parent, module in decoder.named_modules(prefix=prefix):
        call = calls.get(parent)
        sizes = {
            f"{parent}.{name}": skeleton.widths(child)
            for name, child in module.named_children()
            if type(child) in skeleton.LINEAR_TYPES
        }
        firsts, lasts = ([name for name in sizes if style(name) == how] for how in ("colwise", "rowwise"))
        if ("attention" if call else "mlp") not in kinds or not firsts or len(lasts) != 1:
            continue
        inner = {name: sizes[name][1] for name in firsts} | {lasts[0]: sizes[lasts[0]][0]}
        if call:
            queries = call.heads, heads_of(call.heads, call.kv_heads, shard.rank, shard.size)
            keys = call.kv_heads, kv_heads_of(call.kv_heads, shard.rank, shard.size)
            units = {name: keys if name.endswith(BY_KV_HEADS) else queries for name in inner}
        else:
            width = inner[lasts[0]]
            units = dict.fromkeys(inner, (width, inner_part(spec, width, shard.rank, shard.size)))
        if any(
            inner[name] % count or not (call or inner[name] == count) for name, (count, _) in units.items()
        ):
            continue
        for name, (inputs, outputs) in sizes.items():
            axes[name] = Axis.whole(inputs), Axis.whole(outputs)
        for name, (count, keep) in units.items():
            split = Axis.of_heads(count, keep, inner[name] // count)
            axes[name] = (split, axes[name][1]) if name in lasts else (axes[name][0], split)
    return axes
