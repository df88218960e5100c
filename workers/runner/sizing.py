"""How many KV pages a rank has room for."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model import host_memory, memory
from cluster.model.memory import Footprint, size_text
from cluster.model.pools import PoolPlan
from workers.process.groups import Group
from workers.runner.options import RunnerOptions

log = logging.getLogger(__name__)

HEADROOM_TOLERANCE = 0.25  # Graph capture may take this share of the headroom before the pool has to shrink.
REBUILD_MARGIN = 64 * memory.MIB  # A second capture may take a little more than the first.


def check_weights_fit(used: Footprint, device: torch.device) -> None:
    """Refuses weights that cannot fit, before the system would kill the process for loading them."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host_memory.available_host_bytes()
    if used.weights > free:
        raise SetupError(
            f"not enough memory on {device}: this rank's weights take {size_text(used.weights)} and "
            f"{size_text(free)} is free. Try {_smaller_weights(device)}"
        )


def measure_gpu(estimate: Footprint, device: torch.device) -> Footprint:
    """The footprint, once the largest step has run on `device`. The staging ring is already there."""
    # torch has not given back what that step took, so its reserve is the peak, fragmentation included.
    activations = torch.cuda.memory_reserved(device) - estimate.weights - estimate.staging
    return replace(estimate, activations=max(0, activations))


def fill_gpu(
    options: RunnerOptions,
    used: Footprint,
    pools: PoolPlan,
    group: Group | None,
    build: Callable[[int], None],
) -> int:
    """Returns the pool's size in pages. `build` makes such a pool, captures graphs and warms up.

    The graphs need the pool's address, so their memory is only an estimate until the pool is there. If they
    leave too little free, the pool is built once more, smaller by what was lacking.
    """
    room = _spare_bytes(options, used) - used.graphs
    tolerance = HEADROOM_TOLERANCE * _headroom(options, torch.cuda.mem_get_info(options.device)[1])
    for _ in range(2):
        pages = agree_on_pages(options, used, room, pools, group)
        build(pages)
        spare = _spare_bytes(options, used)
        lacking = -_least(0 if spare >= -tolerance else spare, options.device, group)
        if not lacking:
            return pages
        log.warning("Graph capture and warm-up took %s more GPU memory than planned", size_text(lacking))
        room = pools.bytes_of(pages) - lacking - REBUILD_MARGIN
    raise SetupError(
        f"not enough memory on {options.device}: {size_text(lacking)} is lacking after graph capture, even "
        "with a smaller KV pool. Stop other programs on this GPU, or lower --gpu-memory-utilization"
    )


def _spare_bytes(options: RunnerOptions, used: Footprint) -> int:
    """How much more this rank may take: within its own share, and within what the card really has free.

    NCCL allocates its channels later and cannot reclaim torch's cache, so their memory must stay free.
    """
    torch.cuda.synchronize(options.device)
    free, card = torch.cuda.mem_get_info(options.device)
    share = int(card * options.gpu_memory_utilization) // options.sharers
    own = torch.cuda.memory_reserved(options.device) + used.runtime
    return min(share - own, free - _headroom(options, card)) - used.channels


def _headroom(options: RunnerOptions, card: int) -> int:
    """What stays free on the card. A low utilization leaves the rest to other programs, which may use it."""
    return card - int(card * max(options.gpu_memory_utilization, Settings.gpu_memory_utilization))


def agree_on_pages(
    options: RunnerOptions, used: Footprint, room: int, pools: PoolPlan, group: Group | None
) -> int:
    """The pool's size, given this rank's `room` in bytes. All ranks return the same, or all raise."""
    pages = _least(pools.pages_within(room, options.sequence_tokens), options.device, group)
    needed = options.pages_for(options.kv_tokens or min(memory.LEAST_KV_TOKENS, options.max_model_len))
    if pages < needed:
        tokens = needed * options.page_size
        remedy = "a lower --kv-tokens" if options.kv_tokens and pages else _smaller_weights(options.device)
        raise SetupError(
            f"not enough memory on {options.device}: {tokens:,} KV tokens take "
            f"{size_text(pools.bytes_of(needed))}, but there is room for {pages * options.page_size:,} "
            f"beside {size_text(used.weights)} of weights and {size_text(used.total - used.weights)} of "
            f"working memory, with {options.sharers} rank(s) on the device. Try {remedy}"
        )
    if options.kv_tokens:
        return needed
    if options.device.type == "cuda":
        return pages
    return min(pages, options.max_batch_size * options.pages_for(options.sequence_tokens))


def _least(value: int, device: torch.device, group: Group | None) -> int:
    if group is None:
        return value
    everyone = torch.empty(group.size(), dtype=torch.int64, device=device)
    group._allgather_base(everyone, torch.tensor([value], device=device)).wait()
    return int(everyone.min())


def _smaller_weights(device: torch.device) -> str:
    if device.type == "cuda":
        return "a higher --tp or --gpu-memory-utilization, or a smaller model; `baton fit` shows what fits"
    return "fewer workers, --dtype bfloat16 or a smaller model"
