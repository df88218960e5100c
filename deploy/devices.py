"""Deciding what the workers run on."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.errors import SetupError
from cluster.settings import Settings


@dataclass(frozen=True)
class Devices:
    cuda: bool
    sharers: int  # ranks to a device: to one GPU, or to the machine's cores and memory

    def gpus_for(self, tp: int) -> float:
        """What a worker asks of Ray, which counts in ten-thousandths of a GPU."""
        return (tp * 10_000 // self.sharers) / 10_000 if self.cuda else 0

    def assigned(self, gpu_ids: Sequence[int | str], tp: int) -> list[str]:
        """Each rank's device, from the GPUs that Ray gave its replica. Ray names them as
        CUDA_VISIBLE_DEVICES does, while CUDA numbers them by their place in that list."""
        if not self.cuda:
            return ["cpu"] * tp
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return [f"cuda:{visible.split(',').index(str(gpu)) if visible else gpu}" for gpu in sorted(gpu_ids)]


def local_gpu_count(settings: Settings) -> int:
    """Asks torch, because a GPU is no use to a build of torch without CUDA."""
    if settings.device == "cpu":
        return 0
    try:
        ctypes.CDLL("libcuda.so.1")  # With no driver there is no need to spend seconds loading torch.
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count()


def choose_devices(settings: Settings, gpus: int) -> Devices:
    ranks = sum(settings.worker_tps)
    if settings.device == "cpu" or (settings.device == "auto" and not gpus):
        return Devices(cuda=False, sharers=ranks)
    if ranks <= gpus:
        return Devices(cuda=True, sharers=1)
    if gpus == 1 and max(settings.worker_tps) == 1:
        return Devices(cuda=True, sharers=ranks)
    needs = " and ".join(
        f"{size} {role} at TP {settings.tp_of(role)}" for role, size in settings.pools.items()
    )
    raise SetupError(
        f"{needs} need {ranks} GPU{'s' * (ranks > 1)}, and {gpus} can be used here: "
        "ask for fewer workers or ranks (--colocated 1 needs the fewest), or use --device cpu"
    )
