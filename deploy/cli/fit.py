"""`baton fit`: whether a model fits on a kind of GPU, from its config alone."""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Annotated, NamedTuple

import typer

from cluster.config.settings import PAGE_SIZE, Settings
from cluster.errors import SetupError
from cluster.model import memory
from cluster.model.memory import GIB, Footprint, Limits, ShardSize, size_text
from cluster.model.pooling import KINDS, detect_task
from cluster.model.pools import PoolPlan
from cluster.model.spec import ModelSpec, spec_from_config
from loadgen.simulation.cost.cards import CARDS

FORMAT_VERSION = 1
SUGGESTED_TPS = (2, 4, 8)


class RankFit(NamedTuple):
    pages: int  # of the full pool
    room: int  # the bytes left for all pools; negative if it is short
    used: Footprint
    pools: PoolPlan


@dataclass(frozen=True, slots=True)
class WorkerFit:
    """One worker of a disaggregated cluster, on `tp` cards."""

    spec: ModelSpec
    card_bytes: int
    tp: int
    dtype: str
    limits: Limits
    gpus_per_node: int = 8
    utilization: float = Settings.gpu_memory_utilization

    @property
    def spans_nodes(self) -> bool:
        """A worker's ranks are processes of one machine, so such a worker cannot start."""
        return self.tp > self.gpus_per_node

    def ranks(self) -> list[ShardSize]:
        from workers.models.loader import size_worker  # It imports torch, which other commands do without.

        return size_worker(self.spec, self.tp, self.dtype)

    def tightest_rank(self) -> RankFit:
        """The rank with room for the fewest tokens."""
        ranks = []
        for size in self.ranks():
            used, pools = memory.footprint(size, self.limits, gpu=True), self.limits.pool_plan(size.cache)
            room = memory.gpu_pool_bytes(used, self.card_bytes, self.utilization)
            ranks.append(RankFit(pools.pages_within(room, self.limits.max_model_len), room, used, pools))
        return min(ranks, key=lambda rank: rank[:2])

    @property
    def kv_tokens(self) -> int:
        return 0 if self.spans_nodes else self.tightest_rank().pages * PAGE_SIZE

    @property
    def fits(self) -> bool:
        return self.kv_tokens >= min(memory.LEAST_KV_TOKENS, self.limits.max_model_len)


def fit(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or a folder. No weights are fetched.")],
    gpu: Annotated[str, typer.Option(help=f"{', '.join(CARDS)}, or a card's memory in GiB.")] = "h100",
    tp: Annotated[int, typer.Option(help="GPUs in a worker.")] = 1,
    gpus_per_node: Annotated[int, typer.Option(help="A worker never spans nodes.")] = 8,
    dtype: Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    quantization: Annotated[str | None, typer.Option(help="fp8, int8 or int4, for a 16-bit model.")] = None,
    kv_cache_dtype: Annotated[str, typer.Option(help="auto or fp8.")] = "auto",
    model_impl: Annotated[str, typer.Option(help="auto, native or transformers.")] = "auto",
    speculate: Annotated[str | None, typer.Option(help="A draft model or head to make room for.")] = None,
    gpu_memory_utilization: Annotated[
        float, typer.Option(help="The share of a GPU's memory that may be filled.")
    ] = Settings.gpu_memory_utilization,
    max_model_len: Annotated[int | None, typer.Option(help="Context limit; default: the model's.")] = None,
    max_batch_size: Annotated[int | None, typer.Option(help="Sequences in a step.")] = None,
    max_step_tokens: Annotated[int | None, typer.Option(help="Tokens in a step.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say whether a model fits on a kind of GPU, and how many KV tokens remain."""
    from cluster.config.parsing import parse_settings
    from cluster.model.hub import fetch_draft, fetch_model
    from workers.models.loader import spec_for

    flags = {
        "quantization": quantization,
        "kv_cache_dtype": kv_cache_dtype,
        "model_impl": model_impl,
        "speculate": speculate,
        "gpu_memory_utilization": gpu_memory_utilization,
        "max_model_len": max_model_len,
        "max_batch_size": max_batch_size,
        "max_step_tokens": max_step_tokens,
    }
    settings = parse_settings({"model": model, "tp": tp, "dtype": dtype, **flags})
    card_bytes = _card_bytes(gpu)
    if gpus_per_node < 1:
        raise SetupError(f"--gpus-per-node must be at least 1, not {gpus_per_node}")
    if settings.draft:
        settings = replace(settings, speculate=str(fetch_draft(settings.draft, weights=False)))
    if (task := detect_task(folder := fetch_model(model, weights=False))) != "generate":
        raise SetupError(f"`baton fit` sizes only language models, and this is {KINDS[task]}: just serve it")
    spec = spec_for(replace(settings, model=str(folder)), on_gpu=True)
    limits = memory.limits_of(settings, "decode", spec, gpu=True)
    worker = WorkerFit(spec, card_bytes, tp, dtype, limits, gpus_per_node, gpu_memory_utilization)
    print(json.dumps(_summary(worker), indent=2) if as_json else _report(worker, model))


def _card_bytes(gpu: str) -> int:
    if card := CARDS.get(gpu.lower()):
        return card.memory_bytes
    try:
        size = float(gpu)
    except ValueError:
        size = math.nan
    if not 0 < size < 10_000:
        raise SetupError(f"--gpu {gpu!r} is neither a size in GiB, below 10000, nor {', '.join(CARDS)}")
    return int(size * GIB)


def _suggestions(worker: WorkerFit) -> list[str]:
    """The least change of each kind that makes the model fit or, if it does, hold one full context."""
    context = worker.limits.max_model_len
    if worker.kv_tokens >= context:
        return []
    small_steps = replace(
        worker.limits, max_batch_size=32, max_step_tokens=512, staging_tokens=1024, graph_tokens=512
    )
    wider = [tp for tp in SUGGESTED_TPS if worker.tp < tp <= worker.spec.heads]
    tps = [worker.gpus_per_node] if worker.spans_nodes else wider
    codes = () if worker.spec.quantization else ("fp8", "int4")
    kinds = [
        {f"--tp {tp}": replace(worker, tp=tp) for tp in tps},
        {"--dtype bfloat16": replace(worker, dtype="bfloat16")},
        {f"--quantization {code}": _quantized(worker, code) for code in codes},
        {"--kv-cache-dtype fp8": replace(worker, spec=replace(worker.spec, kv_cache_dtype="fp8"))},
        {"--max-batch-size 32 --max-step-tokens 512": replace(worker, limits=small_steps)},
        {f"--gpu {name}": replace(worker, card_bytes=card.memory_bytes) for name, card in CARDS.items()},
    ]
    suggestions = [f"--max-model-len {worker.kv_tokens} states the real limit"] if worker.fits else []
    for changes in kinds:
        for flags, changed in changes.items():
            with suppress(SetupError):  # The model may not allow that change.
                if changed.kv_tokens >= context if worker.fits else changed.fits:
                    suggestions.append(f"{flags} leaves {changed.kv_tokens:,} KV tokens")
                    break
    return suggestions or ["no single change is enough: use a whole node of larger GPUs, or a smaller model"]


def _quantized(worker: WorkerFit, code: str) -> WorkerFit:
    quantization = spec_from_config(worker.spec.whole_config.to_dict(), code, on_gpu=True).quantization
    return replace(worker, spec=replace(worker.spec, quantization=quantization))


def _rows(used: Footprint) -> dict[str, int]:
    """Version 1 of the output calls KV transfer channels "links"."""
    return {"links" if name == "channels" else name: size for name, size in asdict(used).items()}


def _summary(worker: WorkerFit) -> dict[str, object]:
    pages, _, used, pools = worker.tightest_rank()
    return {
        "format_version": FORMAT_VERSION,
        "fits": worker.fits,
        "weight_bytes_per_gpu": used.weights,
        "kv_bytes_per_token": pools.cache.model_bytes_per_token,
        "kv_bytes_per_token_per_gpu": pools.cache.bytes_per_token,
        "kv_tokens": worker.kv_tokens,
        "max_sequences": pools.sequences(pages),
        "kv_cache": pools.cache.describe(),
        "model_impl": worker.spec.model_impl,
        "max_model_len": worker.limits.max_model_len,
        "quantization": worker.spec.quantization_name,
        "kv_cache_dtype": pools.cache.dtype,
        "gpu_memory_utilization": worker.utilization,
        "tp": worker.tp,
        "gpus_per_node": worker.gpus_per_node,
        "gpu_bytes": worker.card_bytes,
        "bytes_per_gpu": _rows(used),
        "suggestions": _suggestions(worker),
    }


def _report(worker: WorkerFit, model: str) -> str:
    pages, room, used, pools = worker.tightest_rank()
    cards = f"{worker.tp} GPU{'s' if worker.tp > 1 else ''} of {size_text(worker.card_bytes)}"
    if worker.spans_nodes:
        verdict = f"{model} does not fit on {cards} a worker: a worker never spans nodes"
        changes = "".join(f"\n  {line}" for line in _suggestions(worker))
        return f"{verdict}, and --gpus-per-node is {worker.gpus_per_node}.\n\nWhat to change:{changes}"
    if worker.fits:
        lines = [f"{model} fits on {cards} a worker, with room for {worker.kv_tokens:,} KV tokens."]
    else:
        lines = [f"{model} does not fit on {cards} a worker."]
    rows = _rows(used) | {"headroom": worker.card_bytes - used.total - room}
    rows["KV pool" if room > 0 else "short by"] = abs(room)
    lines += ["", "On each GPU:", *(f"  {name:<12}{size_text(size):>10}" for name, size in rows.items())]
    if room > 0 and pools.sequences(pages):
        lines += [
            "",
            f"The cache is {pools.cache.describe()}.",
            f"It holds {pools.sequences(pages):,} long sequences at once.",
        ]
    elif room > 0:
        lines[-1] += f"  at {pools.cache.bytes_per_token / 1024:,g} KiB a token"
    if suggestions := _suggestions(worker):
        lack = (
            f"That is less than one context of {worker.limits.max_model_len:,} tokens. "
            if worker.fits
            else ""
        )
        lines += ["", f"{lack}What to change:", *(f"  {line}" for line in suggestions)]
    return "\n".join(lines)
