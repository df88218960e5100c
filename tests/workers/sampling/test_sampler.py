import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from cluster.requests import Sampling
from tests.support.launches import Launches
from workers.sampling import host
from workers.sampling.draw import Draw

SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.5},
    {"temperature": 2.0, "top_k": 7},
    {"temperature": 0.8, "top_p": 0.7},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.15},
    {"temperature": 3.0, "top_p": 0.9},
]


def draw(logits, draws):
    tokens = torch.zeros(len(draws), dtype=torch.int32)
    host.HostSampler().sample(logits, draws, tokens)
    return tokens.long()


def random_logits(rows, vocab_size, spread=2.0):
    return spread * torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0))


def mixed_draws(count):
    choices = [{}, *SETTINGS]
    return [Draw(Sampling(**choices[row % len(choices)], seed=2**64 - 1 - row), row) for row in range(count)]


def expected_probabilities(logits, sampling):
    warpers = [TemperatureLogitsWarper(sampling.temperature), TopKLogitsWarper(sampling.top_k or 10**9)]
    logits = logits.double()
    for warper in [*warpers, TopPLogitsWarper(sampling.top_p), MinPLogitsWarper(sampling.min_p)]:
        logits = warper(None, logits)
    return logits.softmax(1)[0].numpy()


def assert_distributed_as(tokens, probabilities):
    """Pearson's test at five standard deviations, with the rare tokens pooled."""
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert counts[expected == 0].sum() == 0
    rare = expected < 5
    counts, expected = (np.append(values[~rare], values[rare].sum()) for values in (counts, expected))
    statistic = ((counts - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert statistic < len(counts) + 5 * (2 * len(counts)) ** 0.5


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_distribution_is_that_of_transformers(settings):
    logits, count = random_logits(1, 300), 8000
    draws = [Draw(Sampling(**settings, seed=index // 100), index % 100) for index in range(count)]
    tokens = draw(logits.expand(count, -1), draws).numpy()
    assert_distributed_as(tokens, expected_probabilities(logits, Sampling(**settings)))


@pytest.mark.parametrize("step", [(1, 0), (0, 1), (1, -1)], ids=["seed", "position", "both"])
def test_neighbouring_draws_are_independent(step):
    draws = [Draw(Sampling(1.0, seed=step[0] * index), 9000 + step[1] * index) for index in range(8000)]
    tokens = draw(torch.zeros(8000, 8), draws).numpy()
    assert_distributed_as(tokens[::2] * 8 + tokens[1::2], np.full(64, 1 / 64))


@pytest.mark.parametrize("spread", [0.01, 1.0, 3.0, 8.0])
def test_the_nucleus_is_exact_however_flat(spread):
    logits, top_p = random_logits(1, 20_000, spread), torch.tensor([[0.05], [0.5], [0.95], [1.0]])
    scores = (logits - logits.max()).repeat(4, 1)
    kept = scores >= host._nucleus_floor(scores, scores.exp(), top_p)
    for row, p in zip(kept, top_p[:, 0].tolist(), strict=True):
        assert np.array_equal(row, expected_probabilities(logits, Sampling(1.0, top_p=p)) > 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_greedy_draw_reads_16_bit_logits_without_widening_them(dtype):
    logits = (random_logits(40, 3000) + torch.linspace(-30, 30, 40)[:, None]).to(dtype)[:, :2990]
    logits[:, 7] = -torch.inf
    with Launches() as launches:
        tokens = draw(logits, [Draw(Sampling(), 0)] * 40)
    assert torch.equal(tokens, logits.float().argmax(1))
    assert not [launch for launch in launches.seen if ("cpu", dtype) in launch]


def test_ordinary_logits_are_not_sorted(monkeypatch):
    sort, widths = np.sort, []
    monkeypatch.setattr(np, "sort", lambda values: widths.append(values.shape[1]) or sort(values))
    draw(random_logits(4, 49_152, 4.0), [Draw(Sampling(0.8, top_p=0.95, seed=row), 0) for row in range(4)])
    assert 0 < max(widths) < 49_152 / 16


def test_a_draw_does_not_depend_on_its_batch():
    logits, draws = random_logits(70, 3000), mixed_draws(70)
    together = draw(logits, draws)
    assert together.tolist() == [draw(logits[row : row + 1], [draws[row]]).item() for row in range(70)]
    assert together[::8].tolist() == logits[::8].argmax(1).tolist()
    assert (together != logits.argmax(1)).sum() > 30


def test_rounding_in_the_logits_does_not_change_draws():
    logits, draws = random_logits(64, 49_152), [Draw(Sampling(1.0, seed=row), 0) for row in range(64)]
    assert torch.equal(draw(logits, draws), draw(logits + 1e-4 * logits.roll(1, 1).sign(), draws))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-40},
        {"temperature": 5e-324, "top_p": 0.5},
        {"temperature": 1.0, "top_p": 1e-9},
        {"temperature": 1.0, "top_p": 1e-300},
        {"temperature": 1.0, "top_k": 1},
        {"temperature": 1.0, "min_p": 1.0},
    ],
)
def test_extreme_settings_give_the_best_token(settings):
    logits = random_logits(20, 300)
    logits[:, 5] = -torch.inf
    assert torch.equal(draw(logits, [Draw(Sampling(**settings), row) for row in range(20)]), logits.argmax(1))


def test_a_huge_temperature_keeps_top_k():
    logits = random_logits(1, 300)
    tokens = draw(logits.expand(100, -1), [Draw(Sampling(1e300, top_k=3), row) for row in range(100)])
    assert set(tokens.tolist()) == set(logits.topk(3).indices[0].tolist())


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_broken_rows_harm_no_neighbour(poison):
    logits, draws = random_logits(24, 300), mixed_draws(24)
    expected = draw(logits, draws)
    logits[:8], logits[8:16, 299] = poison, poison
    tokens = draw(logits, draws)
    assert torch.equal(tokens[16:], expected[16:])
    assert tokens.min() >= 0 and tokens.max() < 300
