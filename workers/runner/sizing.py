"""How many KV pages a rank has room for."""

from dataclasses import replace

import torch

from cluster.errors import SetupError
from cluster.model import host_memory, memory
from cluster.model.memory import Footprint, size_text
from workers.process.groups import Group
from workers.runner.options import RunnerOptions


def check_weights_fit(used: Footprint, device: torch.device) -> None:
    """Refuses weights that cannot fit, before the system would kill the process for loading them."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host_memory.available_host_bytes()
    if used.weights > free:
        raise SetupError(
            f"not enough memory on {device}: this rank's weights take {size_text(used.weights)} and "
            f"{size_text(free)} is free. Try {_smaller_weights(device)}"
        )


def measure_gpu(estimate: Footprint, device: torch.device, sharers: int) -> tuple[Footprint, int]:
    """The footprint and the bytes left for the pool, once the largest step has run on `device`."""
    torch.cuda.synchronize(device)
    free, card = torch.cuda.mem_get_info(device)
    # torch has not given back what that step took, so its reserve is the peak, fragmentation included.
    reserved = torch.cuda.memory_reserved(device)
    used = replace(estimate, activations=max(0, reserved - estimate.weights))
    alone = replace(used, runtime=card - free - reserved)
    if sharers == 1:
        return alone, memory.gpu_pool_bytes(alone, card)
    # The driver's figure includes what the other ranks have taken so far, so it is only an upper bound.
    return used, min(memory.gpu_pool_bytes(used, card // sharers), memory.gpu_pool_bytes(alone, card))


def agree_on_pages(
    options: RunnerOptions, used: Footprint, room: int, token_bytes: int, group: Group | None
) -> int:
    """The pool's size, given this rank's `room` in bytes. All ranks return the same, or all raise."""
    pages = max(0, room) // (token_bytes * options.page_size)
    if group is not None:
        own = torch.tensor([pages], device=options.device)
        everyone = own.new_empty(group.size())
        group._allgather_base(everyone, own).wait()
        pages = int(everyone.min())
    needed = options.pages_for(options.kv_tokens or min(memory.LEAST_KV_TOKENS, options.max_model_len))
    if pages < needed:
        tokens = needed * options.page_size
        remedy = "a lower --kv-tokens" if options.kv_tokens and pages else _smaller_weights(options.device)
        raise SetupError(
            f"not enough memory on {options.device}: {tokens:,} KV tokens take "
            f"{size_text(tokens * token_bytes)}, but there is room for {pages * options.page_size:,} beside "
            f"{size_text(used.weights)} of weights and {size_text(used.total - used.weights)} of working "
            f"memory, with {options.sharers} rank(s) on the device. Try {remedy}"
        )
    if options.kv_tokens:
        return needed
    if options.device.type == "cuda":
        return pages
    return min(pages, options.max_batch_size * options.pages_for(options.max_model_len))


def _smaller_weights(device: torch.device) -> str:
    if device.type == "cuda":
        return "a higher --tp or a smaller model; `baton fit` shows what fits"
    return "fewer workers, --dtype bfloat16 or a smaller model"
