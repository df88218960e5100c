"""The CPU kernels against the oracle."""

import dataclasses
import gc
import itertools
import random
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F

from cluster.errors import SetupError
from workers.kernels import cpu
from workers.kernels.cpu.arena import HUGE_PAGE, REGION_BYTES, Arena
from workers.kernels.interface import AttentionMetadata, HeadNorm, KvScales
from workers.kernels.reference import ReferenceKernels

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")
ORACLE = ReferenceKernels()
PAGE = cpu.library.PAGE_SIZE
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
each_linear_shape = pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 1), (7, 19), (64, 64), (70, 640), (33, 1300), (5, 672)]
)


def assert_close(actual, expected):
    """Within float32's summation error, and one step of the storage type."""
    torch.testing.assert_close(actual, expected, rtol=max(torch.finfo(actual.dtype).eps, 1e-5), atol=2e-5)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def slots_of(pages, positions):
    return [pages[position // PAGE] * PAGE + position % PAGE for position in positions]


def metadata_of(sequences):
    """From (pages, first new position, context length) for each sequence. The table's rows are strided."""
    table = torch.zeros(len(sequences), max(len(pages) for pages, _, _ in sequences) + 1, dtype=torch.int32)
    positions, slots, starts = [], [], [0]
    for row, (pages, first, end) in zip(table, sequences, strict=True):
        row[: len(pages)] = ints(pages)
        positions += range(first, end) if end else [0]
        slots += slots_of(pages, range(first, end)) if end else [-1]
        starts.append(len(slots))
    lengths = [end for _, _, end in sequences]
    return AttentionMetadata(
        ints(positions), ints(slots), ints(starts), ints(lengths), table[:, :-1], 0, len(slots)
    )


def filled_cache(kernels, slots, wire, pages):
    """A cache that holds `wire` in `slots`, and NaN everywhere else."""
    kv_heads, layers, _, _, dim = wire.shape
    cache = torch.full((layers, 2, pages, kv_heads, PAGE, dim), torch.nan, dtype=wire.dtype)
    kernels.scatter(cache, ints(slots), 0, wire)
    return cache


def gathered(kernels, cache, slots):
    layers, _, _, kv_heads, _, dim = cache.shape
    out = cache.new_empty(kv_heads, layers, 2, len(slots), dim)
    kernels.gather(cache, ints(slots), out)
    return out


@each_dtype
@each_linear_shape
def test_linear_matches_float64(kernels, dtype, outputs, inputs):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    x = torch.randn(100, inputs).to(dtype)
    for bias in (None, torch.randn(outputs).to(dtype)):
        linear = kernels.packed_linear(weight, bias)
        expected = F.linear(x.double(), weight.double(), bias if bias is None else bias.double()).to(dtype)
        for rows in (0, 1, 2, 17, 100 if bias is None else 5):
            assert_close(linear(x[:rows]), expected[:rows])
        assert_close(kernels.linear(weight, bias)(x[:3]), expected[:3])


@pytest.mark.parametrize(("dtype", "inputs"), [(torch.float32, 700), (torch.bfloat16, 704)], ids=str)
def test_linear_is_the_same_in_any_batch_and_on_any_threads(kernels, dtype, inputs):
    linear = kernels.packed_linear(torch.randn(70, inputs).to(dtype), torch.randn(70).to(dtype))
    x = torch.randn(110, inputs).to(dtype)
    whole = linear(x)
    for rows in (*range(1, 14), 16, 17, 33, 49):
        assert torch.equal(linear(x[rows : 2 * rows]), whole[rows : 2 * rows])
    torch.set_num_threads(3)
    assert torch.equal(linear(x), whole)


@each_dtype
@each_linear_shape
def test_gated_linear_matches_float64(kernels, dtype, outputs, inputs):
    weight, x = (torch.randn(2 * outputs, inputs) / inputs**0.5).to(dtype), torch.randn(9, inputs).to(dtype)
    for bias in (None, torch.randn(2 * outputs).to(dtype)):
        gate, up = F.linear(x.double(), weight.double(), bias if bias is None else bias.double()).chunk(2, 1)
        assert_close(kernels.packed_linear(weight, bias, gated=True)(x), (F.silu(gate) * up).to(dtype))


@each_linear_shape
def test_bfloat16_pairs_match_float64_in_any_batch(paired_kernels, outputs, inputs):
    weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16(), torch.randn(outputs).bfloat16()
    linear, x = paired_kernels.linear(weight, bias), torch.randn(100, inputs).bfloat16()
    assert (linear.matrix.fields[2] == cpu.library.PAIRS) == (inputs % 2 == 0)
    whole = linear(x)
    assert_close(whole, F.linear(x.double(), weight.double(), bias.double()).bfloat16())
    for rows in (*range(14), 16, 17, 32, 33, 49):
        assert torch.equal(linear(x[rows : 2 * rows]), whole[rows : 2 * rows])


def test_amx_takes_whole_tiles_of_inputs_once_linux_has_granted_it(paired_kernels, wide_module):
    matrices = [paired_kernels.linear(torch.ones(4, inputs).bfloat16(), None).matrix for inputs in (32, 48)]
    assert [matrix.fields[6] for matrix in matrices] == [wide_module.request_amx(), False]


def test_onednn_takes_bfloat16_only_from_a_build_without_amx(paired_kernels, wide_module, monkeypatch):
    monkeypatch.setattr(cpu, "onednn_has_bfloat16", lambda: True)
    monkeypatch.setattr(cpu, "onednn_linear", lambda weight, bias: "oneDNN")
    weight = torch.ones(4, 4).bfloat16()
    assert cpu.CpuKernels("avx512").linear(weight, None) != "oneDNN"
    monkeypatch.setattr(wide_module, "BUILDS", [cpu.library.builds()[0]._replace(takes_amx=False)])
    assert cpu.CpuKernels("avx512").linear(weight, None) == "oneDNN"


def test_an_arena_lays_tensors_on_cache_lines_without_overlap():
    arena = Arena()
    tensors = [arena.empty(count, torch.int16) for count in (3, 0, 100, REGION_BYTES, 5)]
    for index, tensor in enumerate(tensors):
        tensor[:200], tensor[-200:] = index, index
    assert [tensor[:200].unique().tolist() for tensor in tensors] == [[0], [], [2], [3], [4]]
    assert all(tensor.data_ptr() % 64 == 0 for tensor in tensors)
    assert tensors[0].data_ptr() % HUGE_PAGE == tensors[3].data_ptr() % HUGE_PAGE == 0


def test_float32_weights_are_halved_only_when_that_is_exact(kernels):
    weight, x = torch.randn(64, 50).bfloat16().float(), torch.randn(5, 50)
    halved = kernels.packed_linear(weight, None)
    weight[-1, -1] = 1 + 2**-20
    whole = kernels.packed_linear(weight, None)
    assert [each.matrix.tensors[0].nbytes for each in (halved, whole)] == [weight.nbytes // 2, weight.nbytes]
    assert torch.equal(halved(x)[:, :-1], whole(x)[:, :-1])


def test_packing_lets_go_of_the_weight():
    for prepare in (cpu.CpuKernels().packed_linear, cpu.onednn_linear)[
        : 1 + torch.backends.mkldnn.is_available()
    ]:
        weight = torch.randn(64, 64)
        storage, linear = weakref.ref(weight.untyped_storage()), prepare(weight, None)
        del weight
        gc.collect()
        assert storage() is None
        assert linear(torch.ones(1, 64)).shape == (1, 64)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each_linear_shape
def test_onednn_linear(dtype, outputs, inputs):
    if dtype == torch.bfloat16 and not cpu.onednn_has_bfloat16():
        pytest.skip("oneDNN has no bfloat16 on this processor")
    weight, x = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(100, inputs).to(dtype)
    for bias in (None, torch.randn(outputs).to(dtype)):
        linear = cpu.onednn_linear(weight, bias)
        expected = F.linear(x.double(), weight.double(), bias if bias is None else bias.double()).to(dtype)
        for rows in (0, 1, 20, 100):
            assert_close(linear(x[:rows]), expected[:rows])


@each_dtype
@pytest.mark.parametrize("width", [1, 24, 101, 576])
def test_add_rms_norm(kernels, dtype, width):
    weight = torch.randn(width).to(dtype)
    for update in (None, torch.randn(5, width).to(dtype)):
        residual = torch.randn(5, width).to(dtype)
        expected_residual = residual.clone()
        expected = ORACLE.add_rms_norm(expected_residual, update, weight, 1e-2)
        assert_close(kernels.add_rms_norm(residual, update, weight, 1e-2), expected)
        assert torch.equal(residual, expected_residual)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_number_is_read_and_rounded_as_torch_does(kernels, dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).reshape(1, -1)
    for update in (torch.zeros_like(numbers), numbers.roll(1), numbers[:, torch.randperm(2**16)]):
        residual = numbers.clone()
        kernels.add_rms_norm(residual, update, numbers[0], 1.0)
        torch.testing.assert_close(residual, numbers + update, rtol=0, atol=0, equal_nan=True)


@each_dtype
@pytest.mark.parametrize("width", [1, 37, 1536])
def test_silu_mul(kernels, dtype, width):
    gate_up = (torch.randn(4, 2 * width) * torch.tensor([[0.01], [1], [8], [50]])).to(dtype)
    assert_close(kernels.silu_mul(gate_up), ORACLE.silu_mul(gate_up))


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"),
    [(2, 2, 2), (4, 2, 8), (7, 1, 16), (5, 1, 42), (9, 3, 64), (2, 2, 96), (4, 1, 128)],
)
def test_a_ragged_batch_is_stored_and_attended_to(kernels, dtype, heads, kv_heads, dim):
    rng = random.Random(dim)
    free = rng.sample(range(70), 70)
    sequences = [([], 0, 0)]  # padding
    for new, cached in [
        (1, 0),
        (1, rng.randrange(64, 200)),
        (1, 63),
        (rng.randrange(2, 70), 0),
        (19, rng.randrange(150)),
    ]:
        sequences.append(([free.pop() for _ in range(-(-(cached + new) // PAGE))], cached, cached + new))
    metadata = metadata_of(sequences)
    old = [slot for pages, first, _ in sequences for slot in slots_of(pages, range(first))]
    written = old + metadata.slots[1:].tolist()
    history = torch.randn(kv_heads, 2, 2, len(old), dim).to(dtype)
    qkv = (2 * torch.randn(len(metadata.slots), (heads + 2 * kv_heads) * dim)).to(dtype)
    angles = 6 * torch.rand(256, dim // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)

    for norm in (None, HeadNorm(torch.randn(dim).to(dtype), torch.randn(dim).to(dtype), 1e-2)):
        cache, expected_cache = (filled_cache(each, old, history, 70) for each in (kernels, ORACLE))
        queries = kernels.rope_and_store(qkv, cos_sin, norm, cache[1], metadata)
        assert_close(queries, ORACLE.rope_and_store(qkv, cos_sin, norm, expected_cache[1], metadata))
        wire = gathered(kernels, cache, written)
        assert_close(wire[:, 1], gathered(ORACLE, expected_cache, written)[:, 1])
        assert torch.equal(cache.isnan().sum((1, 2, 3, 4, 5)), expected_cache.isnan().sum((1, 2, 3, 4, 5)))

    same_cache = filled_cache(ORACLE, written, wire, 70)
    for window in (0, 1, rng.randrange(2, 100)):
        actual = kernels.attention(queries, cache[1], metadata, window)
        assert_close(actual, ORACLE.attention(queries, same_cache[1], metadata, window))


def test_an_fp8_cache_rounds_as_torch_does_and_clamps(kernels):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float().nan_to_num(0)
    values = torch.cat([numbers, numbers * (1 + 2**-20)]).view(-1, 512)
    tokens, pages = len(values), len(values) // PAGE
    cache = torch.zeros(1, 2, pages, 1, PAGE, 512).to(torch.float8_e4m3fn)
    metadata = metadata_of([(list(range(pages)), 0, tokens)])
    kernels.rope_and_store(F.pad(values, (1024, 0)), torch.ones(tokens, 512), None, cache[0], metadata)
    stored = gathered(kernels, cache, range(tokens))[0, 0, 1]
    assert torch.equal(stored.float(), values.clamp(-448, 448).to(torch.float8_e4m3fn).float())


@each_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 2, 2), (5, 1, 42), (9, 3, 64)])
def test_an_fp8_cache_is_attended_to_with_its_scales(kernels, dtype, heads, kv_heads, dim):
    metadata, scales = metadata_of([([], 0, 0), ([5], 0, 1), ([6, 0, 3, 1, 4], 0, 70)]), KvScales(0.03, 1.7)
    qkv, slots = torch.randn(72, (heads + 2 * kv_heads) * dim).to(dtype), metadata.slots[1:].tolist()
    cos_sin = F.pad(torch.ones(70, dim // 2), (0, dim // 2))  # no rotation
    cache = torch.full((1, 2, 7, kv_heads, PAGE, dim), torch.nan).to(torch.float8_e4m3fn)
    queries = kernels.rope_and_store(qkv, cos_sin, None, cache[0], metadata, scales)
    kv = qkv[1:, heads * dim :].float().view(-1, 1, 2, kv_heads, dim).permute(3, 1, 2, 0, 4)
    factors = torch.tensor([scales.key, scales.value])[:, None, None]
    rounded = (kv / factors).to(torch.float8_e4m3fn).float()
    assert torch.equal(gathered(kernels, cache, slots).float(), rounded)
    wide_cache = filled_cache(ORACLE, slots, rounded * factors, 7)
    for window in (0, 20):
        expected = ORACLE.attention(queries.float(), wide_cache[0], metadata, window).to(dtype)
        assert_close(kernels.attention(queries, cache[0], metadata, window, scales), expected)


@pytest.mark.parametrize("window", [0, 70])
def test_attention_is_the_same_in_any_chunks_and_on_any_threads(kernels, window):
    pages, queries = list(range(10)), 4 * torch.randn(150, 6, 40)
    cache = filled_cache(kernels, range(150), torch.randn(2, 1, 2, 150, 40), 10)[0]
    whole = kernels.attention(queries, cache, metadata_of([(pages, 0, 150)]), window)
    cuts = [0, 1, 37, 64, 65, 131, 149, 150]
    chunks = metadata_of([(pages, first, end) for first, end in itertools.pairwise(cuts)])
    torch.set_num_threads(3)
    assert torch.equal(kernels.attention(queries, cache, chunks, window), whole)


@each_dtype
def test_scatter_writes_only_its_heads_and_gather_reads_them_back(kernels, dtype):
    slots = random.Random(0).sample(range(5 * PAGE), 37)
    wire, middle = torch.randn(4, 3, 2, 37, 10).to(dtype), torch.randn(2, 3, 2, 37, 10).to(dtype)
    cache = filled_cache(kernels, slots, wire, 5)
    kernels.scatter(cache, ints(slots), 1, middle)
    assert torch.equal(gathered(kernels, cache, slots), torch.cat([wire[:1], middle, wire[3:]]))
    assert gathered(kernels, cache, sorted(set(range(5 * PAGE)) - set(slots))).isnan().all()
    assert gathered(kernels, cache, []).numel() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds of torch are known to have OpenMP")
def test_torchs_thread_pool_is_found():
    assert cpu.library.share_torch_threads()


def test_the_environment_chooses_the_build(monkeypatch):
    monkeypatch.delenv("BATON_CPU_ISA", raising=False)
    assert cpu.CpuKernels().name == f"cpu-{cpu.runnable_isas()[-1]}"
    monkeypatch.setenv("BATON_CPU_ISA", "portable")
    assert cpu.CpuKernels().name == "cpu-portable"
    for isa in {"avx2", "avx512", "mmx"} - set(cpu.runnable_isas()):
        monkeypatch.setenv("BATON_CPU_ISA", isa)
        with pytest.raises(SetupError, match=f"BATON_CPU_ISA is '{isa}'"):
            cpu.CpuKernels()


@pytest.mark.parametrize(
    "x", [torch.ones(4, 8).bfloat16(), torch.ones(8, 4).T, torch.ones(4, 7), torch.ones(4, 8, device="meta")]
)
def test_a_wrong_tensor_is_refused(x):
    kernels = cpu.CpuKernels()
    with pytest.raises(ValueError, match="x must be"):
        kernels.packed_linear(torch.ones(3, 8), None)(x)
    with pytest.raises(ValueError, match="update must be"):
        kernels.add_rms_norm(torch.ones(4, 8), x, torch.ones(8), 1e-5)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("slots", ints([0, 32]), "slot is outside"),
        ("slots", torch.tensor([0, 1]), "slots must be"),
        ("positions", ints([0, 40]), "position is outside"),
        ("page_table", ints([[2]]), "page is outside"),
        ("page_table", torch.tensor([[0]]), "page_table must be"),
        ("context_lens", ints([17]), "longer than its page table"),
        ("context_lens", ints([1]), "shorter than its new tokens"),
        ("query_starts", ints([0, 3]), "does not span"),
    ],
)
def test_a_wrong_metadata_is_refused(field, value, message):
    kernels, cache = cpu.CpuKernels(), torch.zeros(2, 2, 1, PAGE, 8)
    metadata = dataclasses.replace(metadata_of([([0], 0, 2)]), **{field: value})
    with pytest.raises(ValueError, match=message):
        queries = kernels.rope_and_store(torch.ones(2, 24), torch.ones(40, 8), None, cache, metadata)
        kernels.attention(queries, cache, metadata, 0)


def test_a_wrong_transfer_is_refused():
    kernels, cache, kv = cpu.CpuKernels(), torch.zeros(1, 2, 2, 2, PAGE, 8), torch.ones(2, 1, 2, 1, 8)
    with pytest.raises(ValueError, match="do not fit"):
        kernels.scatter(cache, ints([0]), 1, kv)
    with pytest.raises(ValueError, match="slot is outside"):
        kernels.scatter(cache, ints([-1]), 0, kv)
    with pytest.raises(ValueError, match="KV must be"):
        kernels.gather(cache, ints([0, 1]), kv)
    with pytest.raises(SetupError, match="pages of 16 tokens"):
        kernels.gather(torch.zeros(1, 2, 2, 2, 32, 8), ints([0]), kv)
