"""An encoder's CPU kernels against the oracle."""

import pytest
import torch
import torch.nn.functional as F

from tests.workers.kernels.test_cpu import ORACLE, assert_close, each_dtype, ints
from workers.kernels.interface import AttentionMetadata

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")


def ragged(*starts):
    tokens, lengths = ints([0] * starts[-1]), ints(starts).diff()
    return AttentionMetadata(tokens, tokens, ints(starts), lengths, lengths[:, None], 0, starts[-1])


@each_dtype
@pytest.mark.parametrize(("heads", "dim"), [(3, 32), (2, 26), (1, 256)])
def test_encoder_attention_matches_the_oracle(kernels, dtype, heads, dim):
    metadata = ragged(0, 1, 18, 82, 213)  # The last has several spans of keys, and at 256 blocks of queries.
    qkv = torch.randn(213, 3 * heads * dim).to(dtype)
    assert_close(
        kernels.encoder_attention(qkv, heads, metadata), ORACLE.encoder_attention(qkv, heads, metadata)
    )


@pytest.mark.parametrize("starts", [(0, 5), (1, 6), (0, 9, 6)])
def test_starts_outside_the_batch_are_refused(kernels, starts):
    with pytest.raises(ValueError, match="query_starts"):
        kernels.encoder_attention(torch.zeros(6, 12), 1, ragged(*starts))


@each_dtype
@pytest.mark.parametrize("width", [1, 37, 384])
def test_add_layer_norm_matches_float64(kernels, dtype, width):
    residual, update, weight, bias = (torch.randn(*shape, width).to(dtype) for shape in ([5], [5], [], []))
    residual += 20  # A variance from the mean of squares would lose its digits to this.
    expected = F.layer_norm(
        residual.double() + update.double(), (width,), weight.double(), bias.double(), 1e-5
    )
    out = kernels.add_layer_norm(residual, update, weight, bias, 1e-5)
    assert_close(out, expected.to(dtype))
    assert torch.equal(out, residual) and out.data_ptr() != residual.data_ptr()


def test_the_fused_gelu_is_exact_to_float32_everywhere(kernels):
    x = torch.cat([torch.linspace(-9, 9, 20_001), torch.tensor([0, -1e30, 1e30, torch.nan])])[:, None]
    found = kernels.with_gelu(kernels.packed_linear(torch.ones(1, 1), None))(x)
    torch.testing.assert_close(found.double(), F.gelu(x.double()), atol=2e-7, rtol=2e-7, equal_nan=True)
