"""The arithmetic of the paired benchmarks, and their fairness."""

import asyncio
from array import array
from contextlib import AsyncExitStack, nullcontext

import pytest

from cluster.model.spec import spec_from_config
from loadgen.bench.outcome import Ratio
from loadgen.bench.paired import goodput
from loadgen.bench.paired.floors import Machine, allowed
from loadgen.bench.paired.peers import name_peers
from loadgen.errors import LoadError
from loadgen.load.driver import Run
from loadgen.records import Record
from loadgen.workload.plan import Turn
from tests.support.mock_server import Mock

GOODPUT = goodput.Setup(
    model="mock",
    workloads=list(goodput.WORKLOADS),
    loads=[0.5, 1],
    duration_s=0.01,
    rounds=1,
    ttft_ms=2000,
    tpot_ms=100,
    max_itl_ms=250,
    length_scale=0.5,
    serve_flags=[],
)


def test_a_ratio_is_taken_within_each_pair():
    assert Ratio.of([10, 40, 90], [10, 10, 30]) == Ratio(median=3, lowest=1, highest=4)
    assert Ratio.of([1, 1], [1, 0]) is None


def test_peers_are_named_and_checked():
    assert name_peers(["vllm-f32: run {port}", "env A=b: run {port}"]) == {
        "vllm-f32": "run {port}",
        "peer": "env A=b: run {port}",
    }
    with pytest.raises(LoadError, match=r"must hold \{port\}"):
        name_peers(["run 8000"])
    with pytest.raises(LoadError, match="two peers are named peer"):
        name_peers(["one {port}", "two {port}"])


def test_the_floors_agree_with_a_known_model():
    """Llama-3.1-8B reads 7.5 billion weights in a step: all but the embedding's."""
    shape = {"num_key_value_heads": 8, "intermediate_size": 14_336, "vocab_size": 128_256}
    spec = spec_from_config({"model_type": "llama", "architectures": ["LlamaForCausalLM"], **shape})
    machine, turns = Machine(read_bytes_per_s=15e9, operations_per_s=150e9), [Turn(1, 200)] * 32
    alone, batched = (allowed(machine, spec, 2, turns, streams) for streams in (1, 16))
    assert (alone.by_memory, alone.by_matmul, alone.by_both) == pytest.approx((1, 10, 1), rel=0.02)
    assert (batched.by_memory, batched.by_both) == pytest.approx((16, 10), rel=0.02)
    assert allowed(machine, spec, 2, [Turn(200, 200)], 1).by_both == pytest.approx(1 / 1.093, rel=0.02)


def test_goodput_counts_late_slow_and_halting_requests_apart():
    def record(ttft, itls):
        times = [ttft + sum(itls[:index]) for index in range(len(itls) + 1)]
        return Record(scheduled=0, chunks=array("d", times), output_tokens=len(times))

    even, halting = [0.05] * 10, [0.05] * 9 + [0.3]
    run = Run(4, [record(1, even), record(1, halting), record(3, even), record(1, [0.2] * 10)])
    assert goodput.good_shares(GOODPUT, run) == (0.5, 0.25)


async def test_goodput_gives_every_server_the_same_prompts_and_none_twice(words):
    async with AsyncExitStack() as stack:
        mocks = {name: await stack.enter_async_context(Mock().serve()) for name in goodput.FLAGS}
        outcomes = []
        await asyncio.to_thread(
            goodput.take_turns,
            GOODPUT,
            lambda name: nullcontext(mocks[name].url),
            words,
            print,
            outcomes.append,
        )
    assert [len(outcome.figures["trials"]) for outcome in outcomes] == [3, 6, 9, 12]
    assert set(mocks["auto"].prompts) == set(mocks["always"].prompts) < set(mocks["colocated"].prompts)
    openings = [tuple(prompt.split()[:8]) for prompt in mocks["colocated"].prompts]
    assert len(set(openings)) == len(openings)
    assert outcomes[-1].page.html().count("<svg") == 4
