"""The CPU's mixture of experts against the oracle."""

import pytest
import torch
import torch.nn.functional as F

from tests.workers.kernels.test_cpu import ORACLE, assert_close, each_dtype
from tests.workers.kernels.test_cpu_quantized import each_code, random_weight
from tests.workers.kernels.test_cpu_replay import distance
from workers.kernels import cpu
from workers.kernels.interface import LinearWeight

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")
COUNT = 5


def interleaved_gate(x):
    return F.relu(x[:, ::2]) * x[:, 1::2]


each_activation = pytest.mark.parametrize("activation", [None, interleaved_gate], ids=["SiLU", "its own"])


def dense(outputs, inputs, dtype=torch.float32, biased=True):
    return [
        LinearWeight(
            (torch.randn(outputs, inputs) / inputs**0.5).to(dtype),
            torch.randn(outputs).to(dtype) if biased else None,
        )
        for _ in range(COUNT)
    ]


def widened(weights):
    return [LinearWeight(weight.float(), None if bias is None else bias.float()) for weight, bias in weights]


def routed(tokens, hidden, choices=2):
    """No token chooses expert 0, and the ids are strided."""
    ids = 1 + torch.rand(tokens, COUNT - 1).argsort(1)
    return torch.randn(tokens, hidden), ids[:, :choices], torch.rand(tokens, choices)


@each_dtype
@each_activation
@pytest.mark.parametrize(("hidden", "inner", "biased"), [(7, 3, True), (650, 9, False), (10, 645, True)])
def test_experts_match_the_oracle(kernels, dtype, activation, hidden, inner, biased):
    up, down = dense(2 * inner, hidden, dtype, biased), dense(hidden, inner, dtype, biased)
    experts = kernels.experts(COUNT, iter(up), iter(down), activation, dtype)
    x, ids, weights = routed(5, hidden)
    x, weights = x.to(dtype), weights.to(dtype)
    # The kernel rounds nothing on the way, except what it hands to an activation.
    rounded = activation and (lambda inner: activation(inner.to(dtype)).float())
    oracle = ORACLE.experts(COUNT, widened(up), widened(down), rounded, torch.float32)
    expected, actual = oracle(x.float(), ids, weights), experts(x, ids, weights)
    if activation and dtype != torch.float32:  # A sum in another order may round the other way.
        assert actual.dtype == dtype and distance(actual, expected) < torch.finfo(dtype).eps
    else:
        assert_close(actual, expected.to(dtype))
    assert experts(x[:0], ids[:0], weights[:0]).shape == (0, hidden)


@each_code
@each_activation
def test_quantised_experts_match_the_oracle(kernels, code, activation):
    up, down = (
        [LinearWeight(random_weight(code, *shape, 32), torch.randn(shape[0])) for _ in range(COUNT)]
        for shape in [(64, 96), (96, 32)]
    )
    x, ids, weights = routed(4, 96)
    expected = ORACLE.experts(COUNT, up, down, activation, torch.float32)(x, ids, weights)
    assert_close(kernels.experts(COUNT, up, down, activation, torch.float32)(x, ids, weights), expected)
    quick = kernels.experts(COUNT, up, down, activation, torch.bfloat16)
    whole = quick(x.bfloat16(), ids, weights)
    assert distance(whole, expected) < 0.02
    assert torch.equal(quick(x[2:3].bfloat16(), ids[2:3], weights[2:3]), whole[2:3])


def test_bfloat16_pairs_stay_close_to_float32(paired_kernels):
    up, down = dense(64, 32, torch.bfloat16), dense(32, 32, torch.bfloat16)
    x, ids, weights = routed(9, 32)
    x = x.bfloat16()
    expected = ORACLE.experts(COUNT, widened(up), widened(down), None, torch.float32)(x.float(), ids, weights)
    actual = paired_kernels.experts(COUNT, up, down, None, torch.bfloat16)(x, ids, weights)
    assert distance(actual, expected) < torch.finfo(torch.bfloat16).eps


@each_activation
def test_a_token_is_the_same_in_any_batch_and_on_any_threads(kernels, activation):
    """The whole batch takes two waves, and gives each expert several blocks of rows."""
    up, down = dense(16, 12), dense(12, 8)
    experts, batch = kernels.experts(COUNT, up, down, activation, torch.float32), routed(400, 12, choices=3)
    whole = experts(*batch)
    assert_close(whole, ORACLE.experts(COUNT, up, down, activation, torch.float32)(*batch))
    for rows in (1, 2, 5, 30):
        assert torch.equal(experts(*(each[rows : 2 * rows] for each in batch)), whole[rows : 2 * rows])
    torch.set_num_threads(3)
    assert torch.equal(experts(*batch), whole)


def test_a_replay_runs_experts_between_its_segments():
    kernels = cpu.CpuKernels()
    router = kernels.packed_linear(torch.randn(COUNT, 12), None)
    experts = kernels.experts(COUNT, dense(16, 12), dense(12, 8), None, torch.float32)

    def forward(x, metadata, rows):
        best = router(x).topk(2)
        return router(experts(x, best[1], best[0]))

    x, replay = torch.randn(3, 12), kernels.record(forward)
    assert torch.equal(replay(x, None, None), forward(x, None, None)) and len(replay.segments) == 2


@each_activation
def test_a_wrong_call_is_refused(activation):
    experts = cpu.CpuKernels().experts(COUNT, dense(16, 12), dense(12, 8), activation, torch.float32)
    x, ids, weights = routed(3, 12)
    for wrong, message in [
        ((x, torch.full_like(ids, COUNT), weights), "id is outside"),
        ((x, torch.full_like(ids, -1), weights), "id is outside"),
        ((x, ids + 2**32, weights), "id is outside"),
        ((x, ids.int(), weights), "ids must be"),
        ((x[:2], ids, weights), "x must be"),
        ((x, ids, weights[:, :1]), "weights must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            experts(*wrong)


def test_wrong_weights_are_refused():
    up, down = dense(16, 12), dense(12, 8)
    for arguments, message in [
        ((up[1:], down, None), "expected 5 experts"),
        ((up, down[1:] + dense(12, 9)[:1], None), "of one shape"),
        ((up, dense(12, 9), None), "do not chain"),
        ((up, dense(13, 16), F.relu), "do not chain"),
        ((up, down, F.relu), "activation's result must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            cpu.CpuKernels().experts(COUNT, *arguments, torch.float32)(*routed(3, 12))
