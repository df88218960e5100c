"""The device under test, and how several NCCL ranks fit on however many GPUs there are."""

import secrets

import torch

from loadgen.bench.engine.part import default_device

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"


def devices_for(ranks):
    if not ON_GPU:
        return ["cpu"] * ranks
    return [f"cuda:{rank % torch.cuda.device_count()}" for rank in range(ranks)]


def nccl_environment(devices):
    """The variables for one rank. NCCL refuses two ranks on one GPU, so such ranks pose as separate hosts.

    They then talk over loopback sockets, which shows that they work but says nothing of their speed.
    """
    if len(set(devices)) == len(devices):
        return {}
    return {"NCCL_HOSTID": secrets.token_hex(8), "NCCL_NET": "Socket"}


def expect_nccl(*transports):
    """The values for a finding of a check that is meant to use NCCL, given the transports that it did use."""
    used = " and ".join(sorted({transport.lower() for transport in transports})) or "nothing"
    return {"transport": used} | ({} if used == "nccl" else {"fallback": f"{used} ran in place of NCCL"})


def free_bytes():
    return torch.cuda.mem_get_info(DEVICE)[0] if ON_GPU else 0
