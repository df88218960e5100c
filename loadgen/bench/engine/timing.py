"""Times a rank's steps beside what the card can do, and beside transformers."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from cluster.model import memory
from cluster.model.sharding import shard_of
from cluster.model.spec import spec_from_config
from cluster.requests import Sampling
from loadgen.bench.engine.part import default_device
from loadgen.bench.engine.shapes import SHAPES, TINY, Shape
from loadgen.bench.engine.steps import make_batch, next_decode, runner_options
from loadgen.bench.engine.suite import Finding, Save
from workers.kernels.select import resolve_dtype
from workers.models.loader import size_shard, size_worker
from workers.process.lone_rank import LoneRank
from workers.runner.batch import ForwardBatch
from workers.runner.model_runner import ModelRunner
from workers.sampling.draw import Draw

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TARGET_BATCH = 8
DECODE_TARGET = 1.25  # A decode step should take at most this many times the memory floor.
PREFILL_TARGET = 0.65  # A prefill should reach at least this share of the matmul rate.
GREEDY, NUCLEUS = Sampling(), Sampling(temperature=0.8, top_p=0.9)
DECODES = [(1, GREEDY), (TARGET_BATCH, GREEDY), (32, GREEDY), (32, NUCLEUS)]
SPARE_BYTES = 8 * memory.GIB  # The largest batch's KV and the activations need this beside the weights.
TOO_LARGE = Finding("not timed", {"skipped": True, "reason": "the card has too little memory for this shape"})


@dataclass(frozen=True, slots=True)
class Scale:
    context: int
    prompt: int
    steps: int  # in one timed round
    copy_bytes: int
    matrix_side: int


ON_GPU = Scale(context=1024, prompt=2048, steps=32, copy_bytes=2 * memory.GIB, matrix_side=8192)
ON_CPU = Scale(context=32, prompt=64, steps=4, copy_bytes=16 * memory.MIB, matrix_side=256)


def median_seconds(action: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """The time of one action: the median of five rounds of `repeats`, after one round of warm-up."""
    rounds = []
    for _ in range(6):
        _wait_for(device)
        started = time.perf_counter()
        for _ in range(repeats):
            action()
        _wait_for(device)
        rounds.append((time.perf_counter() - started) / repeats)
    return statistics.median(rounds[1:])


def time_engine(save: Save, name: str, quantization: str | None = None, kv_cache_dtype: str = "auto") -> None:
    device = default_device()
    shape, scale = _sized(name, device)
    spec = spec_from_config(shape.config, quantization, kv_cache_dtype, on_gpu=device.type == "cuda")
    dtype = resolve_dtype("auto", device, quantized=quantization is not None)
    shard = shard_of(spec, 0, shape.tp)
    weight_bytes = size_shard(spec, shard, dtype).weight_bytes
    copy_rate, matmul_rate = _card_rates(device, dtype, scale)
    torch.cuda.empty_cache()  # The runner needs the memory that those buffers held.
    save(Finding("measured rates", {"copy_gb_per_s": copy_rate / 1e9, "matmul_tflops": matmul_rate / 1e12}))
    if not _fits(weight_bytes, device):
        save(TOO_LARGE)
        return

    options = runner_options(
        device, "auto", sequences=max(n for n, _ in DECODES), length=scale.context, step_tokens=scale.prompt
    )
    runner = ModelRunner(options, LoneRank(0, shape.tp), random_spec=spec)
    for layer in runner.cache.layers:  # Zeros would draw less power, and so run faster than real data.
        layer.copy_(torch.randn_like(layer, dtype=dtype))
    save(_model_finding(name, device, weight_bytes, runner.kernels.name))

    def step_seconds(batch: ForwardBatch, sampling: Sampling, steps: int) -> float:
        draws = [Draw(sampling, row) for row in range(len(batch.sample_rows))]
        pending = [runner.launch(batch, draws)]

        def step() -> None:  # Like the engine, this queues the next step before it reads the last one.
            pending.append(runner.launch(batch, draws))
            pending.pop(0).result()

        return median_seconds(step, device, steps)

    table_bytes = len(shard.vocab) * spec.hidden_size * dtype.itemsize
    token_bytes = runner.cache.spec.bytes_per_token
    judged = device.type == "cuda" and not quantization

    def floor_seconds(sequences: int) -> float:
        """A step reads all its KV and every weight but the embedding's."""
        return (weight_bytes - table_bytes + sequences * scale.context * token_bytes) / copy_rate

    for size, sampling in DECODES:
        seconds = step_seconds(next_decode([scale.context - 1] * size, scale.context), sampling, scale.steps)
        floor = floor_seconds(size)
        values = {"ms": 1e3 * seconds, "tokens_per_s": size / seconds, "times_memory_floor": seconds / floor}
        if judged and size == TARGET_BATCH:
            values["target_met"] = seconds <= DECODE_TARGET * floor
        label = "" if sampling is GREEDY else ", top-p"
        save(Finding(f"decode, batch {size}, context {scale.context}{label}", {**values}))

    prompt = torch.randint(len(shard.vocab), (scale.prompt,)).tolist()
    chunk = scale.context // 16
    mixed = make_batch([(scale.context - 1, [0])] * TARGET_BATCH + [(0, prompt[:chunk])], scale.context)
    seconds = step_seconds(mixed, GREEDY, scale.steps)
    values = {"ms": 1e3 * seconds, "times_memory_floor": seconds / floor_seconds(TARGET_BATCH)}
    save(Finding(f"mixed, batch {TARGET_BATCH} and {chunk} prompt tokens", {**values}))

    seconds = step_seconds(make_batch([(0, prompt)], scale.prompt), GREEDY, 2)
    wide_bytes = size_shard(shape.spec, shard, dtype).weight_bytes
    products = ((wide_bytes - 2 * table_bytes) * scale.prompt + table_bytes) // dtype.itemsize
    products += spec.layers * len(shard.heads) * spec.head_dim * scale.prompt**2  # causal attention
    share = 2 * products / seconds / matmul_rate
    values = {"ms": 1e3 * seconds, "tokens_per_s": scale.prompt / seconds, "share_of_matmul_rate": share}
    if judged:
        values["target_met"] = share >= PREFILL_TARGET
    save(Finding(f"prefill, {scale.prompt} tokens", {**values}))


def random_model(shape: Shape, device: torch.device, dtype: torch.dtype) -> "PreTrainedModel":
    # The import takes seconds, which the engine's own timing can do without.
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**shape.config)  # type: ignore[arg-type]
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def time_transformers(save: Save, name: str) -> None:
    device = default_device()
    shape, scale = _sized(name, device)
    if not _fits(size_worker(shape.spec, shape.tp, "auto")[0].weight_bytes, device):
        save(TOO_LARGE)
        return
    model = random_model(shape, device, resolve_dtype("auto", device, quantized=False))
    save(_model_finding(name, device, model.get_memory_footprint(), str(model.config._attn_implementation)))

    def seconds_for(sequences: int, length: int, new: int) -> float:
        ids = torch.randint(shape.vocab, (sequences, length), device=device)
        options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "pad_token_id": 0}
        mask = torch.ones_like(ids)
        return median_seconds(lambda: model.generate(ids, attention_mask=mask, **options), device)  # type: ignore[operator]

    seconds = seconds_for(1, scale.prompt, 1)
    save(
        Finding(
            f"prefill, {scale.prompt} tokens", {"ms": 1e3 * seconds, "tokens_per_s": scale.prompt / seconds}
        )
    )
    longer, shorter = (seconds_for(TARGET_BATCH, scale.context, new) for new in (1 + scale.steps, 1))
    seconds = (longer - shorter) / scale.steps
    save(
        Finding(
            f"decode, batch {TARGET_BATCH}, context {scale.context}",
            {"ms": 1e3 * seconds, "tokens_per_s": TARGET_BATCH / seconds},
        )
    )


def _sized(name: str, device: torch.device) -> tuple[Shape, Scale]:
    shape = SHAPES[name]
    return (shape, ON_GPU) if device.type == "cuda" else (replace(TINY, tp=shape.tp), ON_CPU)


def _fits(weight_bytes: int, device: torch.device) -> bool:
    return device.type != "cuda" or weight_bytes + SPARE_BYTES <= torch.cuda.mem_get_info(device)[1]


def _model_finding(name: str, device: torch.device, weight_bytes: int, kernels: str) -> Finding:
    shape = name if device.type == "cuda" else "a tiny stand-in"
    return Finding("model", {"shape": shape, "weights_gib": weight_bytes / memory.GIB, "kernels": kernels})


def _card_rates(device: torch.device, dtype: torch.dtype, scale: Scale) -> tuple[float, float]:
    """Returns the bytes a second that a copy reads and writes, and a matmul's operations a second."""
    source, target = torch.randn(2, scale.copy_bytes // dtype.itemsize, dtype=dtype, device=device)
    left, right = torch.randn(2, scale.matrix_side, scale.matrix_side, dtype=dtype, device=device)
    copy_s = median_seconds(lambda: target.copy_(source), device, 5)
    matmul_s = median_seconds(lambda: left @ right.T, device, 5)
    return 2 * scale.copy_bytes / copy_s, 2 * scale.matrix_side**3 / matmul_s


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
