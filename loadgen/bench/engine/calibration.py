"""Times enough kinds of step to fit the cost model, which `baton simulate --calibrate` then does.

The findings are a "calibration" that describes the device and the model, a "step" for each kind of step,
and a "host" for Python's part of a step at each batch size.
"""

import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cluster.config.settings import PAGE_SIZE, Settings
from cluster.model.host_memory import available_host_bytes
from cluster.model.memory import GIB
from cluster.model.spec import spec_from_config
from cluster.requests import Sampling
from loadgen.bench.engine.part import default_device
from loadgen.bench.engine.shapes import DEFAULT_MODEL_SHAPE, SHAPES
from loadgen.bench.engine.steps import make_batch, runner_options
from loadgen.bench.engine.suite import Finding, Save
from protos.rank_pb2 import Send, Store
from protos.worker_pb2 import Commands, Submit
from workers.engine.loop import Engine, Inbox, SessionMessage
from workers.engine.reports import RouterSession
from workers.kernels.interface import Kernels, Linear
from workers.kernels.select import select_kernels
from workers.process.lone_rank import LoneRank
from workers.process.ranks import usable_cores
from workers.runner.batch import ForwardBatch, Step, StepOutput
from workers.runner.model_runner import ModelRunner
from workers.sampling.draw import Draw
from workers.sampling.processors import LogitsProcessorFactory
from workers.scheduling.limits import SchedulerLimits
from workers.scheduling.scheduler import Scheduler

ROUNDS = range(3, 10)  # Every kind of step is timed in each round, so that a busy moment spoils no median.
ROUNDS_S = 12  # for each thread count; no further round begins after it
HOST_STEPS = 12


class StepKind(NamedTuple):
    sequences: int
    query: int  # the new tokens of each sequence
    context: int  # including those


def step_kinds(batch: int, chunk: int, positions: int) -> list[StepKind]:
    """Decodes of up to `batch` sequences and prefills of up to `chunk` tokens, at short and long contexts."""
    short, long = chunk // 4, 4 * chunk
    kinds = [StepKind(max(1, batch >> halvings), 1, short) for halvings in (8, 5, 4, 3, 2, 1, 0)]
    kinds += [StepKind(max(1, batch // part), 1, context) for part in (32, 8) for context in (chunk, long)]
    kinds += [StepKind(batch // 4, 1, 2 * chunk), StepKind(4, chunk // 4, chunk // 4)]
    kinds += [StepKind(1, chunk // part, chunk // part) for part in (16, 8, 4, 2, 1)]
    kinds += [StepKind(1, chunk // 8, long), StepKind(1, chunk, long)]
    return [kind for kind in dict.fromkeys(kinds) if kind.context <= positions]


def time_steps(save: Save, config_json: str, dtype: str, tp: str, *thread_counts: str) -> None:
    """With no config, the model is the default one on a CPU and Llama 8B on a GPU."""
    device, cores = default_device(), usable_cores()
    on_gpu = device.type == "cuda"
    usual = SHAPES["8b"] if on_gpu else DEFAULT_MODEL_SHAPE
    config = json.loads(config_json) or usual.config | {"dtype": "bfloat16"}
    spec, (batch, chunk) = spec_from_config(config), Settings().step_size(on_gpu)
    card_bytes = torch.cuda.mem_get_info(device)[1] if on_gpu else available_host_bytes()
    kinds = step_kinds(batch, chunk, spec.max_positions)
    longest = max(kind.context for kind in kinds)
    options = runner_options(device, dtype, sequences=batch, length=longest, step_tokens=min(chunk, longest))
    # A GPU takes the pool that fits, because a large model may leave no room for the largest kinds of step.
    kv_tokens = None if on_gpu else max(kind.sequences * kind.context for kind in kinds)
    options = replace(options, kv_tokens=kv_tokens, max_step_tokens=chunk, graphs=None)
    kernels = select_kernels(device)
    if not on_gpu and spec.config.dtype == torch.bfloat16:
        kernels = cast(Kernels, _RoundedWeights(kernels))
    runner = ModelRunner(options, LoneRank(0, int(tp)), random_spec=spec, kernels=kernels)
    for tensor in runner.cache.tensors:
        tensor.normal_()  # Zeros would draw less power, and so run faster than real data.
    kinds = [kind for kind in kinds if kind.sequences * kind.context <= runner.page_count * PAGE_SIZE]
    description: dict[str, float | str | bool] = {
        "device": torch.cuda.get_device_name(device) if on_gpu else "cpu",
        "memory_gib": card_bytes / GIB,
        "cores": cores,
        "dtype": runner.cache.spec.dtype,
        "tp": int(tp),
        "kernels": runner.kernels.name,
        "config": json.dumps(config),
    }
    save(Finding("calibration", description))

    # By default, a rank gets half of the cores in a disaggregated cluster and all of them in a colocated one.
    wanted = {int(count) for count in thread_counts} or {max(1, cores // 2), cores}
    for threads in [1] if on_gpu else sorted(wanted):
        torch.set_num_threads(threads)
        for kind, seconds in _median_step_seconds(runner, kinds).items():
            save(Finding("step", {"threads": threads, **kind._asdict(), "ms": 1e3 * seconds}))
        for sequences in (1, batch // 2):
            seconds = _host_seconds(runner, sequences)
            save(Finding("host", {"threads": threads, "sequences": sequences, "ms": 1e3 * seconds}))


class _RoundedWeights:
    """Kernels that round the random weights to bfloat16, as those of the model's checkpoint are.

    A CPU keeps such weights in 16 bits even under float32, so its steps read half as many bytes.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> object:
        return getattr(self._kernels, name)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self._kernels.linear(weight.bfloat16().to(weight.dtype), bias)

    def gated_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self._kernels.gated_linear(weight.bfloat16().to(weight.dtype), bias)


def _median_step_seconds(runner: ModelRunner, kinds: Sequence[StepKind]) -> dict[StepKind, float]:
    rounds: dict[StepKind, list[float]] = {kind: [] for kind in kinds}
    deadline = time.monotonic() + ROUNDS_S
    for done in range(ROUNDS.stop):
        if done >= ROUNDS.start and time.monotonic() > deadline:
            break
        for kind in kinds:
            rounds[kind].append(_step_seconds(runner, kind))
    return {kind: statistics.median(seconds) for kind, seconds in rounds.items()}


def _step_seconds(runner: ModelRunner, kind: StepKind) -> float:
    ids = torch.randint(len(runner.shard.vocab), (kind.sequences, kind.query)).tolist()
    batch = make_batch([(kind.context - kind.query, each) for each in ids], kind.context)
    draws = [Draw(Sampling(), row) for row in range(kind.sequences)]
    # On a GPU, as in the engine, the timed step is queued while another runs.
    ahead = runner.launch(batch, draws) if runner.on_gpu else None
    started = time.perf_counter()
    step = runner.launch(batch, draws)
    if ahead:
        ahead.result()
        started = time.perf_counter()
    step.result()
    return time.perf_counter() - started


@dataclass
class _TimedExecutor:
    """Runs an engine's steps one at a time, and counts the seconds that are the device's."""

    runner: ModelRunner
    overlaps: bool = False
    device_s: float = 0.0
    _step: Step | None = None

    def execute(
        self,
        stores: Sequence[Store],
        sends: Sequence[Send],
        batch: ForwardBatch | None,
        draws: Sequence[Draw],
    ) -> "_TimedExecutor | None":
        if batch is None:
            return None
        started = time.perf_counter()
        self._step = self.runner.launch(batch, draws)
        if not self.runner.on_gpu:  # A CPU computes the step inside the launch.
            self.device_s += time.perf_counter() - started
        return self

    def result(self) -> StepOutput:
        assert self._step
        started = time.perf_counter()
        output = self._step.result()
        self.device_s += time.perf_counter() - started
        return output


def _host_seconds(runner: ModelRunner, sequences: int) -> float:
    """What a real engine and scheduler add to a decode step."""
    options, vocab_size, executor = runner.options, runner.spec.vocab_size, _TimedExecutor(runner)
    limits = SchedulerLimits(
        page_count=runner.page_count,
        page_size=PAGE_SIZE,
        max_model_len=options.max_model_len,
        max_batch_size=options.max_batch_size,
        max_step_tokens=options.max_step_tokens,
        staging_tokens=0,
    )
    processors = LogitsProcessorFactory(options.folder, vocab_size, frozenset())
    engine = Engine(Scheduler(limits), executor, Inbox(), vocab_size, processors.build, clock=lambda: 0.0)
    submits = [Submit(attempt_id=n + 1, token_ids=[0], max_tokens=HOST_STEPS) for n in range(sequences)]
    engine.inbox.put(SessionMessage(RouterSession(), Commands(submits=submits)))
    steps = []
    for _ in range(HOST_STEPS):
        executor.device_s, started = 0.0, time.perf_counter()
        engine.step()
        steps.append(time.perf_counter() - started - executor.device_s)
    return statistics.median(steps)
