"""The settings of `baton plan`: the workload flags of `baton load`, and those that describe the search."""

from dataclasses import dataclass, fields
from pathlib import Path

from cluster.config.settings import Settings
from loadgen.errors import LoadError
from loadgen.load.config import WorkloadConfig
from loadgen.load.declaration import flag, same_as, setting
from loadgen.load.summary import Targets
from loadgen.simulation.config import HARDWARE, SimulationConfig

MODEL = "Model"
MAX_GPUS = 1024
MAX_EFFORT = 1000
# These settings of `baton serve` hold for every layout.
SERVE_SETTINGS = ("dtype", "quantization", "kv_cache_dtype", "gpu_memory_utilization", "max_model_len")
# The planner always searches for the rate of an open loop, and warms each run up itself.
WITHOUT_EFFECT = ("concurrency", "warmup", "sweep", "sweep_steps")


@dataclass(frozen=True)
class PlanConfig(WorkloadConfig):
    gpu: str | None = same_as(SimulationConfig, "gpu")
    gpus: int = setting(8, HARDWARE, "The GPUs to divide into workers.")
    gpus_per_node: int = same_as(SimulationConfig, "gpus_per_node")
    calibrate: Path | None = same_as(SimulationConfig, "calibrate")  # noqa: RUF009

    dtype: str = setting("auto", MODEL, "auto, float32, bfloat16 or float16.")
    quantization: str | None = setting(None, MODEL, "Quantise a 16-bit checkpoint: fp8, int8 or int4.")
    kv_cache_dtype: str = setting("auto", MODEL, "auto or fp8.")
    gpu_memory_utilization: float = setting(
        Settings.gpu_memory_utilization, MODEL, "The share of a GPU's memory that its ranks may fill."
    )
    max_model_len: int | None = setting(
        None, MODEL, "The context limit. Default: the model's, or what a layout has room for."
    )

    effort: float = setting(1, "Search", "Multiplies the time taken, for longer runs of more layouts.")

    def __post_init__(self) -> None:
        # The planner chooses the rates, so the flags that need `--rate` elsewhere work here without it.
        values = {each.name: getattr(self, each.name) for each in fields(WorkloadConfig)}
        values["rate"] = self.rate or (None if self.trace else 1)
        SimulationConfig(**values)
        if self.targets == Targets():
            raise LoadError("a plan needs a latency target, such as --slo-ttft-ms or --slo-tpot-ms")
        for name, most in (("gpus", MAX_GPUS), ("effort", MAX_EFFORT)):
            if getattr(self, name) > most:
                raise LoadError(f"{flag(name)} must be at most {most:,}, not {getattr(self, name):g}")

    @property
    def targets(self) -> Targets:
        return Targets(self.slo_ttft_ms or None, self.slo_tpot_ms or None, self.slo_e2e_ms or None)

    @property
    def flags_without_effect(self) -> list[str]:
        return [flag(name) for name in WITHOUT_EFFECT if getattr(self, name) != getattr(PlanConfig, name)]
