"""The settings of `baton simulate` that are not the cluster's: those of `baton load`, and the hardware."""

from dataclasses import dataclass
from pathlib import Path

from loadgen.errors import LoadError
from loadgen.load.config import LoadConfig
from loadgen.load.declaration import WHEN, same_as, setting
from loadgen.records import POOLING_TASKS

HARDWARE = "Hardware"
# A load config may hold these, so that one file serves both commands. They have no flags here.
WITHOUT_EFFECT = ("url", "model", "tokenizer", "warmup", "task")


@dataclass(frozen=True)
class SimulationConfig(LoadConfig):
    timeout: float = same_as(LoadConfig, "timeout", panel=WHEN)

    gpu: str | None = setting(None, HARDWARE, "A card that `baton fit --help` lists. Default: h100.")
    gpus_per_node: int = setting(8, HARDWARE, "A worker never spans nodes.")
    calibrate: Path | None = setting(None, HARDWARE, "Timings from `baton bench engine`.")  # noqa: RUF009
    worker_startup: float = setting(
        60, HARDWARE, "Seconds until a worker that the autoscaler adds is ready.", sign="0 or more"
    )
    acceptance: float = setting(
        0, HARDWARE, "The chance that a token of --speculate is right, from 0 to 1.", sign="0 or more"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task in POOLING_TASKS:
            raise LoadError(f"only generation is simulated, so the task cannot be {self.task}")
        if self.acceptance > 1:
            raise LoadError(f"--acceptance is a chance from 0 to 1, not {self.acceptance:g}")
        if not self.ignore_eos:
            raise LoadError(
                "--no-ignore-eos needs a real model: set the answers' lengths with --output-tokens"
            )
