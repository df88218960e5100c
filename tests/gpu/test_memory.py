"""A rank that has filled the card with its pool, under traffic that uses every feature.

Without a GPU the card is only an account of memory, so its figures show nothing but that this check runs.
"""

import gc
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

from cluster.config.settings import PAGE_SIZE, Settings
from cluster.model import memory
from cluster.model.memory import GIB, MIB
from cluster.model.spec import spec_from_config
from loadgen.bench.engine.shapes import SHAPES, TINY
from tests.gpu.devices import DEVICE, ON_GPU
from tests.support.fake_card import FakeCard, GpuRunner
from tests.support.launches import Launches, triton_recorded
from tests.support.proposers import Oracle
from tests.support.traffic import random_submit, serve
from workers.models.loader import size_shard
from workers.process.lone_rank import LoneRank
from workers.runner import sizing
from workers.runner.model_runner import ModelRunner
from workers.runner.options import RunnerOptions

pytestmark = pytest.mark.gpu

if ON_GPU:  # A card too small for half of 70B gets four of its layers.
    LARGE = torch.cuda.get_device_properties(DEVICE).total_memory > 75 * GIB
    SHAPE, SETTINGS = replace(SHAPES["70b-tp2"], layers=80 if LARGE else 4), Settings()
else:
    SHAPE, SETTINGS = replace(TINY, tp=2), Settings(max_batch_size=8, max_step_tokens=32)
FORMATS = {"16 bits": (None, "auto"), "FP8 weights and KV": ("fp8", "fp8")}


@pytest.fixture
def empty_card():
    gc.collect()  # The last test's runner holds nearly all of the card.
    torch.cuda.empty_cache()
    with triton_recorded(run=True), nullcontext() if ON_GPU else FakeCard().installed():
        yield


def traffic(limits):
    """Short prompts that fill the batch, and a few that fill whole steps."""
    submits = [random_submit(seed, SHAPE.vocab) for seed in range(limits.max_batch_size * 5 // 4)]
    for index, submit in enumerate(submits):
        submit.max_tokens = limits.max_batch_size // 4
        if index % 50 == 0:
            submit.token_ids.extend(torch.randint(SHAPE.vocab, (3 * limits.max_step_tokens // 2,)).tolist())
    return submits


def held_mib():
    """What torch holds, what the driver has given out besides, and what is free."""
    (free, total), reserved = torch.cuda.mem_get_info(DEVICE), torch.cuda.memory_reserved(DEVICE)
    return reserved / MIB, (total - free - reserved) / MIB, free / MIB


def pinned_blocks():
    return torch.cuda.host_memory_stats()["num_host_alloc"] if ON_GPU else 0


@pytest.mark.parametrize("name", FORMATS)
def test_traffic_stays_within_the_budget_and_does_nothing_new(name, empty_card, record_property):
    spec = spec_from_config(SHAPE.config, *FORMATS[name], on_gpu=ON_GPU)
    limits = memory.limits_of(SETTINGS, "colocated", spec, gpu=True)
    options = RunnerOptions(
        folder=Path(),
        device=torch.device(DEVICE.type, 0),
        dtype="auto",
        page_size=PAGE_SIZE,
        kv_tokens=None,
        sharers=1,
        speculates=True,
        **asdict(limits),
    )
    with Launches() as starting:
        runner = (ModelRunner if ON_GPU else GpuRunner)(options, LoneRank(0, SHAPE.tp), random_spec=spec)
    before, retries = held_mib(), torch.cuda.memory_stats(DEVICE).get("num_alloc_retries", 0)
    pinned = pinned_blocks()
    with Launches() as serving:
        serve(runner, traffic(limits), overlap=runner.overlaps, arrivals=8)
        proposer = Oracle("right", lambda stream, count: stream.tokens[-1:] * count)
        submits = [random_submit(seed, spec.vocab_size) for seed in range(8)]
        serve(runner, submits, overlap=runner.overlaps, proposer=proposer, at_once=2)
    (reserved, outside, free), pinned = held_mib(), pinned_blocks() - pinned
    retries = torch.cuda.memory_stats(DEVICE).get("num_alloc_retries", 0) - retries
    new = sorted({launch[0] for launch in set(serving.seen) - set(starting.seen)})

    planned = memory.footprint(size_shard(spec, runner.shard, runner.dtype), limits, gpu=True)
    headroom = (1 - options.gpu_memory_utilization) * (reserved + outside + free)
    values = {
        "layers": SHAPE.layers,
        "kv_tokens": runner.page_count * PAGE_SIZE,
        "peak_beside_pool_mib": reserved + outside - runner.cache.tensors[0].nbytes / MIB,
        "fit_estimate_mib": planned.total / MIB,
        "torch_growth_mib": reserved - before[0],
        "driver_growth_mib": outside - before[1],
        "free_mib": free,
        "headroom_mib": headroom,
        "allocation_retries": retries,
        "blocks_pinned_under_traffic": pinned,
        "first_used_under_traffic": " ".join(new) or "nothing",
    }
    record_property(name, values)
    assert not new and not pinned
    assert not retries, "torch ran out of memory, and had to stop the card to empty its cache"
    # Graph capture may have used a share of the headroom, and traffic may use as much again.
    assert free >= (1 - 2 * sizing.HEADROOM_TOLERANCE) * headroom
