"""Fits several NCCL ranks on however many GPUs there are."""

import secrets

import torch


def devices_for(ranks: int, device: torch.device) -> list[str]:
    if device.type != "cuda":
        return ["cpu"] * ranks
    return [f"cuda:{rank % torch.cuda.device_count()}" for rank in range(ranks)]


def nccl_environment(devices: list[str]) -> dict[str, str]:
    """For one rank. NCCL refuses two ranks on one GPU of one host, so those pose as separate hosts.

    They then talk over loopback sockets, which shows that they work and nothing of their speed.
    """
    if len(set(devices)) == len(devices):
        return {}
    return {"NCCL_HOSTID": secrets.token_hex(8), "NCCL_NET": "Socket"}
