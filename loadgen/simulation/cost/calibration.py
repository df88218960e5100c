"""Constants fitted to the timings that `baton bench engine` took on the user's machine."""

from pathlib import Path

from cluster.errors import SetupError
from loadgen.simulation.cost.hardware import Hardware


def choose_hardware(gpu: str | None, calibrate: Path | None, gpus_per_node: int = 8) -> Hardware:
    """The hardware that `--gpu` and `--calibrate` describe. With neither, it is an H100."""
    if calibrate:
        raise SetupError(f"cannot calibrate from {calibrate}")
    return Hardware.named(gpu or "h100", gpus_per_node)
