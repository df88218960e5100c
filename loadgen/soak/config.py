"""The settings of `baton soak`. Each field is a flag of the same name."""

import re
from dataclasses import dataclass

from loadgen.errors import LoadError
from loadgen.load.config import ServerConfig, WorkloadConfig
from loadgen.load.declaration import SERVER, WHEN, same_as, setting

LIMITS, CHAOS = "What counts as a fault", "Chaos"
SECONDS_PER_FAULT = 45
TARGETS = RANKS, SUPERVISOR, CONTROL_PLANE = "ranks", "supervisor", "control-plane"


def _seconds(duration: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", duration.strip().lower())):
        raise LoadError(f"{duration!r} is not a duration: write it as 90, 90s, 15m, 8h or 2d")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


@dataclass(frozen=True)
class SoakServerConfig(ServerConfig):
    timeout: float = same_as(ServerConfig, "timeout", default=300)
    metrics_url: str | None = setting(None, SERVER, "Prometheus text. Default: /metrics of an http:// URL.")


@dataclass(frozen=True)
class SoakConfig:
    """summary.json records these fields under "config"."""

    duration: float = setting("15m", WHEN, "Such as 90, 90s, 15m or 8h.", parse=_seconds)
    concurrency: int = setting(8, WHEN, "Streams.")
    prompt_tokens: str = same_as(WorkloadConfig, "prompt_tokens")
    output_tokens: str = same_as(WorkloadConfig, "output_tokens")
    max_model_len: int | None = same_as(ServerConfig, "max_model_len")
    seed: int = same_as(WorkloadConfig, "seed")
    max_memory_growth_mb: float = setting(64, LIMITS, "For each process.")
    max_file_growth: int = setting(16, LIMITS, "For each process.")
    max_drift: float = setting(1.5, LIMITS, "The ratio of late to early median TTFT, or TPOT.")
    settle: float = setting(60, LIMITS, "Seconds for an idle cluster to free its pages.")
    keep_going: bool = setting(False, LIMITS, "Run on after a fault.")

    def __post_init__(self) -> None:
        if self.max_drift <= 1:
            raise LoadError(f"--max-drift is a ratio and must be above 1, not {self.max_drift:g}")


@dataclass(frozen=True)
class ChaosConfig:
    faults: int | None = setting(
        None, CHAOS, f"How many. Default: one for every {SECONDS_PER_FAULT} s of --duration."
    )
    serve: str = setting(
        "--prefill 2 --decode 2 --dtype float32 --disaggregate always",
        CHAOS,
        "That cluster's `baton serve` flags, as one string.",
    )
    targets: str = setting(",".join(TARGETS), CHAOS, "The processes to kill and freeze, with commas.")

    def __post_init__(self) -> None:
        if not self.target_set <= set(TARGETS):
            raise LoadError(f"--targets takes one or more of {', '.join(TARGETS)}, not {self.targets!r}")

    @property
    def target_set(self) -> set[str]:
        return {target.strip() for target in self.targets.split(",")}
