"""The fused sampler: its draws in Triton's interpreter or on a GPU, its launches, and its binaries."""

import importlib.util
import zlib

import numpy as np
import pytest
import torch

from cluster.requests import Sampling
from protos.worker_pb2 import Destination, Submit
from tests.gpu.sampler_draws import differing_draws, sample
from tests.support import cuda_compile
from tests.support.fake_model import VOCAB, FakeWorker
from tests.support.launches import Launches, triton_recorded
from tests.support.traffic import draws_of, random_submit, sequence_of
from tests.support.triton_process import run_with_triton
from workers.sampling.draw import Draw
from workers.sampling.host import HostSampler
from workers.sampling.processors import LogitsProcessor

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed"),
]

GPU = torch.cuda.is_available()
DEVICE, META = torch.device("cuda" if GPU else "cpu"), torch.device("meta")


@pytest.fixture
def run():
    return run_with_triton


def fused_sampler(capacity, vocab_size, device=DEVICE):
    from workers.sampling.fused import FusedSampler

    return FusedSampler(capacity, vocab_size, device)


@pytest.mark.parametrize(
    ("rows", "vocab_size", "dtype", "steps", "longest"),
    [
        (12, 333, torch.float32, 2, 40),
        (10, 9001, torch.bfloat16, 2, 5000),
        pytest.param(100, 9001, torch.float32, 3, 40, marks=pytest.mark.long),
        pytest.param(24, 128_256, torch.bfloat16, 2, 40, marks=pytest.mark.long),
    ],
)
def test_it_draws_what_the_reference_draws(run, rows, vocab_size, dtype, steps, longest):
    assert run(differing_draws, rows, vocab_size, dtype, DEVICE, steps, longest) == []


def draw_from(logits, samplings):
    draws = [Draw(sampling, row) for row, sampling in enumerate(samplings)]
    return sample(fused_sampler(*logits.shape), logits.to(DEVICE), draws)


def test_extreme_settings_and_broken_rows_are_safe(run):
    extreme = [Sampling(1e-40), Sampling(5e-324, top_p=0.5), Sampling(1, top_p=1e-300), Sampling(1, min_p=1)]
    logits = torch.randn(10, 300, generator=torch.Generator().manual_seed(0))
    logits[:, 5], logits[4:, 299] = -torch.inf, torch.tensor([torch.nan, torch.inf] * 3)
    logits[6], logits[7], logits[8] = torch.nan, torch.inf, -torch.inf
    tokens = run(draw_from, logits, extreme + [Sampling(1, 20, 0.9)] * 5 + [Sampling()])
    assert tokens[:4] == logits[:4].argmax(1).tolist()
    assert all(0 <= token < 300 for token in tokens)


class SamplingWorker(FakeWorker):
    """The fake model's context seeds real logits, which a real sampler draws from."""

    def __init__(self, sampler, device, **settings):
        super().__init__(processor=lambda submit: LogitsProcessor(submit, None), **settings)
        self.sampler, self.device, self.unheard = sampler, device, 0

    def draw(self, contexts, draws):
        self.unheard += sum(len(draw.tokens) < draw.position for draw in draws if draw.processor)
        if not draws:
            return [], {}
        logits = np.array([np.random.default_rng(zlib.crc32(c.tobytes())).random(VOCAB) for c in contexts])
        logits[:, :6] += 3  # Without penalties, an answer would repeat these tokens.
        tokens = sample(self.sampler, torch.tensor(logits, dtype=torch.float32, device=self.device), draws)
        return [[token] for token in tokens], {}


PROMPTS, ANSWER = {1: [0, 1, 2, 9], 2: [3, 3, 4], 3: [5, 0]}, 10


def penalised(attempt_id, delivered=(), **fields):
    return Submit(
        attempt_id=attempt_id,
        token_ids=[*PROMPTS[attempt_id], *delivered],
        answer_start=len(PROMPTS[attempt_id]),
        max_tokens=ANSWER - len(delivered),
        stop_ids=[VOCAB - 1],
        sampling={"top_p": 1},
        logits_processing={"repetition_penalty": 1.2, "frequency_penalty": 0.8, "min_tokens": ANSWER},
        **fields,
    )


def disturbed_answers(delivered):
    """Request 1 is handed off, 2 is a retry, and the three share two slots and too few pages."""
    limits = {"overlaps": True, "max_batch_size": 2, "page_count": 6, "assumed_answer_tokens": 1}
    prefill, decode = (SamplingWorker(fused_sampler(2, VOCAB), DEVICE, **limits) for _ in range(2))
    decode.command(submits=[penalised(1, awaits_kv=True)])
    decode.run()
    prefill.command(submits=[penalised(1, destination=Destination(address="decode"))])
    prefill.run()
    prefill.carry(decode)
    decode.command(submits=[penalised(2, delivered), penalised(3)])
    decode.run()
    answers = decode.tokens | {1: prefill.tokens[1] + decode.tokens[1], 2: delivered + decode.tokens[2]}
    return answers, decode.counters.preemptions, decode.unheard


def test_counts_survive_overlap_preemption_a_hand_off_and_a_retry(run):
    reference = SamplingWorker(HostSampler(), "cpu")
    reference.command(submits=[penalised(attempt_id) for attempt_id in PROMPTS])
    reference.run()
    answers, preemptions, unheard = run(disturbed_answers, reference.tokens[2][:3])
    assert answers == reference.tokens
    assert preemptions and unheard > ANSWER, "most draws are launched before the last token is known"


def test_a_sequence_whose_last_token_is_unheard_keeps_its_slot():
    from workers.sampling.fused import CountSlots

    slots = CountSlots(2)
    assert [slots.claim("old", 5), slots.claim("other", 9)] == [(0, False), (1, False)]
    slots.keep(["new", "old"])
    assert [slots.claim("new", 3), slots.claim("old", 6)] == [(1, False), (0, True)]
    assert not slots.claim("other", 10)[1]


def launch_steps(vocab_size, dtype, sizes):
    """A meta tensor has no values, so anything that would wait for a GPU raises."""
    sampler = fused_sampler(max(sizes), vocab_size, META)
    for size in sizes:
        sequences = [sequence_of(random_submit(row, vocab_size), vocab_size) for row in range(size)]
        logits, out = (
            torch.empty(size, vocab_size, dtype=dtype, device=META),
            torch.empty(size, dtype=torch.int32, device=META),
        )
        sampler.sample(logits, draws_of(sequences), out)


@pytest.mark.parametrize("size", [1, 33, 256, 1024])
def test_a_step_takes_at_most_four_launches(size):
    with triton_recorded(run=False), Launches() as launches:
        launch_steps(128_256, torch.bfloat16, [size])
    names = [launch[0] for launch in launches.seen]
    assert names[-2:] == ["process_kernel", "draw_kernel"] and len(names) <= 4, names


@pytest.fixture(scope="module")
def build():
    with cuda_compile.compiler() as build:
        yield build


@pytest.mark.parametrize("card", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("vocab_size", "dtype"),
    [
        (128_256, torch.bfloat16),
        pytest.param(32_001, torch.float16, marks=pytest.mark.long),
        pytest.param(151_936, torch.bfloat16, marks=pytest.mark.long),
        pytest.param(262_208, torch.float32, marks=pytest.mark.long),
    ],
)
def test_each_kernel_compiles_once_and_does_not_spill(build, card, vocab_size, dtype):
    builds = build(card, launch_steps, vocab_size, dtype, [1, 7, 64])
    assert sorted(each.kernel for each in builds) == ["draw_kernel", "process_kernel", "recount_kernel"]
    assert cuda_compile.misfits(builds) == []
