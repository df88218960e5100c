"""The copies between a rank's pages and chunks of KV."""

import numpy as np
import pytest
import torch

from cluster.model.cache_spec import CacheSpec, LayerCache
from workers.kernels.reference import ReferenceKernels
from workers.kv_cache.tensors import KvCache

SLOTS = np.array([9, 2, 3], np.int32)
SHAPE = (2, 3, 2, len(SLOTS), 8)


def cache_of(dtype):
    return KvCache(CacheSpec((LayerCache("kv", 2, range(2), 8, dtype),) * 3), 4, 4, ReferenceKernels(), "cpu")


@pytest.mark.parametrize("dtype", ["float32", "float8_e4m3fn"])
def test_gather_writes_only_its_part_of_a_callers_buffer(dtype):
    cache = cache_of(dtype)
    chunk = torch.randn(SHAPE).to(cache.tensors[0].dtype)
    cache.scatter(SLOTS, 0, chunk)
    ring = torch.zeros(3, *SHAPE, dtype=chunk.dtype)
    assert cache.gather(SLOTS, ring[1]).data_ptr() == ring[1].data_ptr()
    assert torch.equal(ring[1].float(), chunk.float())
    assert not ring[::2].float().any()
    assert chunk.nbytes == len(SLOTS) * cache.spec.bytes_per_token


@pytest.mark.parametrize(
    "out", [torch.empty(SHAPE)[:1], torch.empty(SHAPE).half(), torch.empty(*SHAPE, 2)[..., 0]]
)
def test_gather_refuses_a_buffer_that_does_not_fit(out):
    with pytest.raises(ValueError, match="contiguous buffer"):
        cache_of("float32").gather(SLOTS, out)
