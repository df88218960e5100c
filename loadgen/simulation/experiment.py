"""What `baton simulate` does: run a workload once, or sweep its rate, each time on a new cluster."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cluster.config.settings import Settings
from loadgen.load.driver import Run
from loadgen.load.experiment import SWEEP_START_RATE, next_rate, plan
from loadgen.simulation.cluster import SimulatedCluster
from loadgen.simulation.config import SimulationConfig
from loadgen.simulation.cost.model import CostModel
from loadgen.simulation.run import SimulatedStep, simulate
from loadgen.workload.tokens import TokenCounter


def context_of(settings: Settings, cost: CostModel) -> int:
    """The context limit that the cluster would tell `baton load`. Raises `SetupError` if it cannot start."""
    return SimulatedCluster(settings, cost).length_limit.tokens


def simulate_experiment(
    settings: Settings,
    cost: CostModel,
    config: SimulationConfig,
    context: int,
    progress: Callable[[str, Run], None] = lambda *_: None,
) -> list[SimulatedStep]:
    """Returns the one step of a plain run, or a sweep's steps in the order in which they ran."""

    def measure(title: str, config: SimulationConfig) -> SimulatedStep:
        return simulate(
            settings,
            cost,
            config,
            plan(config, TokenCounter(), context),
            context=context,
            startup_s=config.worker_startup,
            timeout_s=config.timeout,
            acceptance=config.acceptance,
            stop=partial(progress, title),
        )

    if not config.sweep:
        return [measure("Simulating", config)]
    steps: list[SimulatedStep] = []
    verdicts: dict[float, bool] = {}
    rate: float | None = config.rate or SWEEP_START_RATE
    while rate and len(steps) < config.sweep_steps:
        steps.append(step := measure(f"Step {len(steps) + 1}, {rate:.3g}/s", replace(config, rate=rate)))
        step.outline["offered_rate"] = rate
        if step.passed and (step.outline["span_s"] or 0) * 1000 < 5 * (step.summary["e2e_ms"]["p50"] or 0):
            step.summary["notes"].append(
                "Arrivals were too brief for a queue to build: use a longer --duration."
            )
        if len(steps) == 1 and step.run.failed == step.run.planned:
            break
        verdicts[rate] = step.passed
        rate = next_rate(verdicts)
    return steps
