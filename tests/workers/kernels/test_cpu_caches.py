"""The CPU kernels of scored and windowed attention, latents and recurrent states, against the oracle."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from cluster.errors import SetupError
from tests.workers.kernels.test_cpu import (
    ORACLE,
    PAGE,
    assert_close,
    each_dtype,
    filled_cache,
    gathered,
    ints,
    metadata_of,
    slots_of,
)
from workers.kernels import cpu
from workers.kernels.interface import UNSCALED, DeltaRule, KvScales, Scoring

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")
FP8 = torch.float8_e4m3fn
each_cache_type = pytest.mark.parametrize(
    ("dtype", "cached"),
    [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.float16,) * 2, (torch.bfloat16, FP8)],
    ids=str,
)
# Padding, then sequences that start with a page, on its last token, in its middle, and from nothing.
SEQUENCES = [([], 0, 0), ([7, 2], 16, 17), ([9, 4], 15, 17), ([1, 8, 3], 29, 35), ([6, 5], 0, 18)]
PAGES = 11
CUTS = [0, 1, 3, 15, 16, 17, 33, 39, 40]


def padded(metadata):
    """With a padding sequence of two tokens at the end, and one of none."""
    end = int(metadata.query_starts[-1])
    return replace(
        metadata,
        positions=torch.cat([metadata.positions, ints([0, 0])]),
        slots=torch.cat([metadata.slots, ints([-1, -1])]),
        query_starts=torch.cat([metadata.query_starts, ints([end + 2, end + 2])]),
        context_lens=torch.cat([metadata.context_lens, ints([0, 0])]),
        page_table=torch.cat([metadata.page_table, metadata.page_table[[0, 0]]]),
    )


BATCH = padded(metadata_of(SEQUENCES))
TOKENS = len(BATCH.slots)
CACHED_SLOTS = [slot for pages, first, _ in SEQUENCES for slot in slots_of(pages, range(first))]


def assert_same(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@each_cache_type
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 10), (4, 2, 64), (1, 1, 512)])
def test_stored_keys_are_attended_to_with_any_scoring(kernels, dtype, cached, heads, kv_heads, dim):
    scales = KvScales(0.5, 1.7) if cached == FP8 else UNSCALED
    history = torch.randn(kv_heads, 1, 2, len(CACHED_SLOTS), dim).to(cached)
    cache, expected_cache = (filled_cache(each, CACHED_SLOTS, history, PAGES) for each in (kernels, ORACLE))
    keys, values = torch.randn(2, TOKENS, kv_heads, dim).to(dtype)
    kernels.store(keys, values, cache[0], BATCH, scales)
    ORACLE.store(keys, values, expected_cache[0], BATCH, scales)
    every = range(PAGES * PAGE)
    assert_same(gathered(kernels, cache, every), gathered(ORACLE, expected_cache, every))

    queries, sinks = torch.randn(TOKENS, heads, dim).to(dtype), torch.linspace(3, -2, heads)
    for window, scoring in [(0, Scoring(0.03)), (0, Scoring(soft_cap=1.5)), (5, Scoring(0.1, 20.0, sinks))]:
        expected = ORACLE.attention(queries, expected_cache[0], BATCH, window, scales, scoring)
        assert_close(kernels.attention(queries, cache[0], BATCH, window, scales, scoring), expected)


def test_an_extreme_sink_takes_all_of_the_weight_or_none(kernels):
    cache = filled_cache(kernels, range(3), torch.randn(1, 1, 2, 3, 8), 1)[0]
    arguments = torch.randn(3, 2, 8), cache, metadata_of([([0], 0, 3)]), 0, UNSCALED
    sunk = kernels.attention(*arguments, Scoring(sinks=torch.tensor([-torch.inf, 1e4])))
    assert torch.equal(sunk[:, :8], kernels.attention(*arguments)[:, :8]) and not sunk[:, 8:].any()


@pytest.mark.parametrize(("window", "first"), [(1, 96), (17, 96), (20, 110), (70, 149)])
def test_pages_before_the_window_change_nothing(kernels, window, first):
    pages, queries = list(range(1, 11)), torch.randn(150 - first, 2, 40)
    cache = filled_cache(kernels, slots_of(pages, range(150)), torch.randn(1, 1, 2, 150, 40), 11)[0]
    freed = (first + 1 - window) // PAGE
    whole, windowed = (
        kernels.attention(queries, cache, metadata_of([(table, first, 150)]), window)
        for table in (pages, [0] * freed + pages[freed:])
    )
    assert freed and torch.equal(windowed, whole)


@each_cache_type
@pytest.mark.parametrize(("heads", "width", "value_dim"), [(3, 21, 21), (20, 24, 10), (1, 576, 512)])
def test_latents_are_stored_and_attended_to(kernels, dtype, cached, heads, width, value_dim):
    cache = torch.full((PAGES * PAGE, width), torch.nan)
    cache[CACHED_SLOTS] = torch.randn(len(CACHED_SLOTS), width)
    cache = cache.to(cached).view(PAGES, PAGE, width)
    queries, latents = torch.randn(TOKENS, heads, width).to(dtype), torch.randn(TOKENS, width).to(dtype)
    latents[1, -1], queries[1, :, -1] = 1000, 0  # beyond FP8's range
    expected_cache, rest = cache.clone(), (BATCH, value_dim, width**-0.5)
    expected = ORACLE.latent_attention(queries, latents, expected_cache, *rest)
    assert_close(kernels.latent_attention(queries, latents, cache, *rest), expected)
    assert_same(cache, expected_cache)


def test_latent_attention_is_the_same_in_any_chunks_and_on_any_threads(kernels):
    queries, latents = torch.randn(40, 5, 24), torch.randn(40, 24)

    def attend(cuts):
        chunks = metadata_of([([2, 0, 1], first, end) for first, end in itertools.pairwise(cuts)])
        return kernels.latent_attention(
            queries, latents, torch.full((3, PAGE, 24), torch.nan), chunks, 16, 0.7
        )

    whole = attend([0, 40])
    torch.set_num_threads(3)
    assert torch.equal(attend(CUTS), whole)


def delta_layer(heads, ratio, key_dim, value_dim, taps, tokens, dtype=torch.float32):
    """Its inputs, its rule, and states that nothing has written."""
    channels = 2 * key_dim + ratio * value_dim
    rule = DeltaRule(
        key_heads=heads,
        ratio=ratio,
        key_dim=key_dim,
        value_dim=value_dim,
        conv_weight=torch.randn(heads * channels, taps),
        decay_rate=-torch.rand(heads * ratio),
        dt_bias=torch.randn(heads * ratio),
    )
    inputs = [torch.randn(tokens, heads * width).to(dtype) for width in (channels, ratio, ratio)]
    floats = ratio * key_dim * value_dim + (taps - 1) * channels
    return inputs, rule, torch.full((PAGES, heads, floats), torch.nan)


@each_dtype
@pytest.mark.parametrize(
    "sizes", [(2, 2, 8, 16, 4), (3, 1, 5, 70, 2), (1, 3, 3, 2, 1), (1, 1, 128, 128, 4)], ids=str
)
def test_the_delta_rule_continues_from_its_states_and_saves_them(kernels, dtype, sizes):
    inputs, rule, states = delta_layer(*sizes, TOKENS, dtype)
    inputs[1][3:5, 0], inputs[2][5:7, 0] = torch.tensor([[100, -100]] * 2)  # These overflow a plain exp.
    states[[7, 9, 8]] = torch.randn(3, *states.shape[1:])
    metadata = replace(BATCH, page_table=BATCH.page_table.masked_fill(BATCH.page_table == 6, 0))
    expected_states = states.clone()
    expected = ORACLE.gated_delta(*inputs, rule, expected_states, metadata)
    assert_close(kernels.gated_delta(*inputs, rule, states, metadata), expected)
    torch.testing.assert_close(states, expected_states, rtol=1e-5, atol=2e-5, equal_nan=True)


def test_the_delta_rule_and_its_oracle_match_transformers():
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    (qkv, b, a), rule, states = delta_layer(2, 3, 8, 16, 4, 40)
    convolved = modeling.causal_conv1d_fn(qkv.T[None], rule.conv_weight, activation="silu").mT
    query, key, value = convolved.split([16, 16, 96], dim=2)
    expected, matrices = modeling.torch_chunk_gated_delta_rule(
        *(x.unflatten(2, (2, 8)).repeat_interleave(3, dim=2) for x in (query, key)),
        value.unflatten(2, (6, 16)),
        g=rule.decay_rate * F.softplus(a + rule.dt_bias)[None],
        beta=b.sigmoid()[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    for each in (ORACLE, cpu.CpuKernels()):
        actual = each.gated_delta(qkv, b, a, rule, states.fill_(torch.nan), metadata_of([([3, 1, 2], 0, 40)]))
        assert_close(actual, expected[0].flatten(1))
        assert_close(states[2, :, : 3 * 8 * 16], matrices.reshape(2, -1))


def test_the_delta_rule_is_the_same_in_any_chunks_and_on_any_threads(kernels):
    inputs, rule, unwritten = delta_layer(2, 2, 16, 20, 4, 40)

    def run(cuts):
        states = unwritten.clone()
        outputs = [
            kernels.gated_delta(
                *(x[first:end] for x in inputs), rule, states, metadata_of([([3, 1, 2], first, end)])
            )
            for first, end in itertools.pairwise(cuts)
        ]
        return torch.cat(outputs), states[1:4]

    chunked = run(CUTS)
    torch.set_num_threads(3)
    assert all(map(torch.equal, run([0, 40]), chunked))


@pytest.mark.parametrize(
    ("field", "value", "message", "readers"),
    [
        ("slots", ints([0, PAGES * PAGE]), "slot is outside", ["store", "latent"]),
        ("slots", ints([0, -2]), "slot is outside", ["store", "latent"]),
        ("page_table", ints([[PAGES]]), "page is outside", ["latent", "delta"]),
        ("context_lens", ints([17]), "longer than its page table", ["latent", "delta"]),
        ("context_lens", ints([-1]), "shorter than its new tokens", ["latent", "delta"]),
        ("query_starts", ints([0, 3]), "does not span", ["latent", "delta"]),
    ],
)
def test_a_wrong_metadata_is_refused(field, value, message, readers):
    kernels, metadata = cpu.CpuKernels(), replace(metadata_of([([1], 0, 2)]), **{field: value})
    x, (inputs, rule, states) = torch.ones(2, 1, 8), delta_layer(1, 1, 4, 4, 4, 2)
    calls = {
        "store": lambda: kernels.store(x, x, torch.zeros(2, PAGES, 1, PAGE, 8), metadata),
        "latent": lambda: kernels.latent_attention(x, x[:, 0], torch.zeros(PAGES, PAGE, 8), metadata, 4, 1.0),
        "delta": lambda: kernels.gated_delta(*inputs, rule, states, metadata),
    }
    for reader in readers:
        with pytest.raises(ValueError, match=message):
            calls[reader]()


def test_wrong_sizes_are_refused():
    kernels, metadata, x = cpu.CpuKernels(), metadata_of([([1], 0, 2)]), torch.ones(2, 1, 8)
    inputs, rule, states = delta_layer(1, 1, 4, 4, 4, 2)
    with pytest.raises(ValueError, match="sinks must be"):
        kernels.attention(
            x, torch.zeros(2, 2, 1, PAGE, 8), metadata, 0, UNSCALED, Scoring(sinks=torch.ones(2))
        )
    with pytest.raises(SetupError, match="not 8 with values of 9"):
        kernels.latent_attention(x, x[:, 0], torch.zeros(2, PAGE, 8), metadata, 9, 1.0)
    with pytest.raises(ValueError, match="states must be"):
        kernels.gated_delta(*inputs, rule, torch.zeros(PAGES, 1, 16), metadata)
    with pytest.raises(SetupError, match="keys of 2048"):
        kernels.gated_delta(*inputs, replace(rule, key_dim=2048), states, metadata)
