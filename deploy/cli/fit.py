"""`baton fit`: whether a model fits on a kind of GPU, from its config alone."""

import json
import math
from dataclasses import asdict, dataclass, replace
from typing import Annotated

import typer

from cluster.config.settings import PAGE_SIZE, Settings
from cluster.errors import SetupError
from cluster.model import memory
from cluster.model.memory import GIB, Footprint, Limits, size_text
from cluster.model.sharding import shards_of
from cluster.model.spec import ModelSpec, read_model_spec

FORMAT_VERSION = 1
# Roughly what CUDA can address on each card, which is less than its name says. Smallest first.
GPU_GIB = {
    "t4": 14.5,
    "l4": 21.9,
    "a10g": 21.9,
    "rtx4090": 23.5,
    "a100-40gb": 39.3,
    "l40s": 44.3,
    "a100": 79.1,
    "h100": 79.1,
    "h200": 139.7,
    "b200": 178.3,
}
SUGGESTED_TPS = (2, 4, 8)  # A worker's GPUs share a node.


@dataclass(frozen=True, slots=True)
class Plan:
    """One worker of a disaggregated cluster, on `tp` cards."""

    spec: ModelSpec
    card_bytes: int
    tp: int
    item_bytes: int
    limits: Limits

    def tightest_rank(self) -> tuple[Footprint, int, int]:
        """The footprint, KV bytes a token and spare bytes of the rank with room for the fewest tokens."""
        ranks = []
        for shard in shards_of(self.spec, self.tp):
            used = memory.footprint(self.spec, shard, self.item_bytes, self.limits, gpu=True)
            token_bytes = memory.kv_bytes_per_token(self.spec, len(shard.kv_heads), self.item_bytes)
            ranks.append((used, token_bytes, memory.gpu_pool_bytes(used, self.card_bytes)))
        return min(ranks, key=lambda rank: rank[2] / rank[1] if rank[2] > 0 else rank[2])

    @property
    def kv_tokens(self) -> int:
        _, token_bytes, room = self.tightest_rank()
        return max(0, room) // (token_bytes * PAGE_SIZE) * PAGE_SIZE

    @property
    def fits(self) -> bool:
        return self.kv_tokens >= min(memory.LEAST_KV_TOKENS, self.limits.max_model_len)


def fit(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or a folder. No weights are fetched.")],
    gpu: Annotated[str, typer.Option(help=f"{', '.join(GPU_GIB)}, or a card's memory in GiB.")] = "h100",
    tp: Annotated[int, typer.Option(help="GPUs in a worker.")] = 1,
    dtype: Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    max_model_len: Annotated[int | None, typer.Option(help="Context limit; default: the model's.")] = None,
    max_batch_size: Annotated[int | None, typer.Option(help="Sequences in a step.")] = None,
    max_step_tokens: Annotated[int | None, typer.Option(help="Tokens in a step.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say whether a model fits on a kind of GPU, and how many KV tokens remain."""
    from cluster.model.hub import fetch_model

    sizes = {
        "max_model_len": max_model_len,
        "max_batch_size": max_batch_size,
        "max_step_tokens": max_step_tokens,
    }
    settings = Settings.from_mapping({"model": model, "tp": tp, "dtype": dtype, **sizes})
    card_bytes = _card_bytes(gpu)
    spec = read_model_spec(fetch_model(model, weights=False))
    limits = memory.limits_of(settings, "decode", spec, gpu=True)
    plan = Plan(spec, card_bytes, tp, memory.ITEM_BYTES.get(dtype, 2), limits)
    print(json.dumps(_summary(plan), indent=2) if as_json else _report(plan, model))


def _card_bytes(gpu: str) -> int:
    try:
        size = GPU_GIB.get(gpu.lower()) or float(gpu)
    except ValueError:
        size = math.nan
    if not 0 < size < 10_000:
        raise SetupError(f"--gpu {gpu!r} is neither a size in GiB, below 10000, nor {', '.join(GPU_GIB)}")
    return int(size * GIB)


def _suggestions(plan: Plan) -> list[str]:
    """The least change of each kind that makes the model fit or, if it does, hold one full context."""
    context = plan.limits.max_model_len
    if plan.kv_tokens >= context:
        return []
    small_steps = replace(plan.limits, max_batch_size=32, max_step_tokens=512, staging_tokens=1024)
    kinds = [
        {f"--tp {tp}": replace(plan, tp=tp) for tp in SUGGESTED_TPS if plan.tp < tp <= plan.spec.heads},
        {"--dtype bfloat16": replace(plan, item_bytes=2)},
        {"--max-batch-size 32 --max-step-tokens 512": replace(plan, limits=small_steps)},
        {f"--gpu {name}": replace(plan, card_bytes=int(size * GIB)) for name, size in GPU_GIB.items()},
    ]
    suggestions = [f"--max-model-len {plan.kv_tokens} states the real limit"] if plan.fits else []
    for changes in kinds:
        for flags, changed in changes.items():
            if changed.kv_tokens >= context if plan.fits else changed.fits:
                suggestions.append(f"{flags} leaves {changed.kv_tokens:,} KV tokens")
                break
    return suggestions or ["no single change is enough: raise --tp on a larger GPU, or take a smaller model"]


def _summary(plan: Plan) -> dict[str, object]:
    used, token_bytes, _ = plan.tightest_rank()
    return {
        "format_version": FORMAT_VERSION,
        "fits": plan.fits,
        "weight_bytes_per_gpu": used.weights,
        "kv_bytes_per_token": memory.kv_bytes_per_token(plan.spec, plan.spec.kv_heads, plan.item_bytes),
        "kv_bytes_per_token_per_gpu": token_bytes,
        "kv_tokens": plan.kv_tokens,
        "max_model_len": plan.limits.max_model_len,
        "tp": plan.tp,
        "gpu_bytes": plan.card_bytes,
        "bytes_per_gpu": asdict(used),
        "suggestions": _suggestions(plan),
    }


def _report(plan: Plan, model: str) -> str:
    used, token_bytes, room = plan.tightest_rank()
    cards = f"{plan.tp} GPU{'s' if plan.tp > 1 else ''} of {size_text(plan.card_bytes)}"
    if plan.fits:
        lines = [f"{model} fits on {cards} a worker, with room for {plan.kv_tokens:,} KV tokens."]
    else:
        lines = [f"{model} does not fit on {cards} a worker."]
    rows = asdict(used) | {"headroom": plan.card_bytes - used.total - room}
    rows["KV pool" if room > 0 else "short by"] = abs(room)
    lines += ["", "On each GPU:", *(f"  {name:<12}{size_text(size):>10}" for name, size in rows.items())]
    lines[-1] += f"  at {token_bytes / 1024:,g} KiB a token" if room > 0 else ""
    if suggestions := _suggestions(plan):
        lack = f"That is less than one context of {plan.limits.max_model_len:,} tokens. " if plan.fits else ""
        lines += ["", f"{lack}What to change:", *(f"  {line}" for line in suggestions)]
    return "\n".join(lines)
