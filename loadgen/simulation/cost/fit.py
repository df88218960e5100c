"""Fits the GPU constants to public measurements: `python -m loadgen.simulation.cost.fit CSV`.

The measurements are `silicon_sample.csv` of https://github.com/ai-dynamo/aiconfigurator at 095f58a (NVIDIA,
Apache-2.0). Each row used is one colocated server of TensorRT-LLM, vLLM or SGLang under a closed loop.
"""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.hub import fetch_model
from cluster.model.quantization import WeightScheme
from cluster.model.spec import read_model_config
from loadgen.simulation.cost.closed_loop import ClosedLoop
from loadgen.simulation.cost.hardware import Constants, Hardware
from loadgen.simulation.cost.model import WorkerCost
from loadgen.simulation.cost.shape import ModelShape, shape_from_config
from loadgen.simulation.cost.solver import solve

# The fit starts from these guesses, so that a model left out has no say through the shipped constants.
GUESSES = {
    "memory_share": 0.8,
    "compute_share": 0.7,
    "kv_share": 0.8,
    "attention_share": 0.5,
    "link_share": 0.6,
    "layer_s": 30e-6,
    "expert_layer_s": 30e-6,
    "all_reduce_s": 5e-6,
    "logit_s": 2e-11,
}
# The rows hardly tell attention from the other products. A weaker prior lets those rates drift apart.
PRIOR = 50
TTFT_WEIGHT = 0.25  # TTFT depends much more than TPOT on each engine's scheduler.
# The file does not record the engines' flags. These are usual on an H100.
STEP_TOKENS, BATCH_SIZE = 8192, 512


@dataclass(frozen=True, slots=True)
class Measurement:
    model: str
    cost: WorkerCost  # Rows with the same model, types, card and TP share one.
    loop: ClosedLoop
    ttft_s: float
    tpot_s: float


def _as_stored(shape: ModelShape) -> ModelShape:
    """Baton repeats a block's scale for each row and widens MX scales. The measured engines do neither."""

    def stored(scheme: WeightScheme) -> WeightScheme:
        if scheme.block_rows > 1:
            return replace(scheme, group_size=0)
        return replace(scheme, scale_dtype="float8_e4m3fn") if scheme.code == "fp4" else scheme

    if not (quantization := shape.spec.quantization):
        return shape
    rules = tuple((modules, scheme and stored(scheme)) for modules, scheme in quantization.rules)
    return replace(shape, spec=replace(shape.spec, quantization=replace(quantization, rules=rules)))


def read_measurements(path: Path, configs: Path | None = None) -> list[Measurement]:
    """A model's config is in `configs`, under the model's name, or else comes from the hub."""

    @cache
    def shape_of(model: str, fp8: bool) -> ModelShape:
        folder = configs / model if configs else fetch_model(model, weights=False)
        config = read_model_config(folder)
        quantization = "fp8" if fp8 and not config.get("quantization_config") else None
        # The file does not record KV types either. A run in FP8 is taken to keep its KV in FP8.
        return _as_stored(shape_from_config(config, "auto", quantization, "fp8" if fp8 else "auto"))

    @cache
    def worker_of(model: str, fp8: bool, system: str, tp: int) -> tuple[WorkerCost, int]:
        cost = WorkerCost(shape_of(model, fp8), Hardware.named(system.removesuffix("_sxm")), tp)
        settings = Settings(colocated=1, tp=tp, max_batch_size=BATCH_SIZE, max_step_tokens=STEP_TOKENS)
        return cost, cost.kv_tokens(settings, "colocated")

    def measurement(row: dict[str, str]) -> Measurement:
        model, lengths = row["model_path"], (int(row[key]) for key in ("batch_size", "isl", "osl"))
        cost, kv_tokens = worker_of(model, row["precision"] == "fp8", row["system"], int(row["tp_size"]))
        loop = ClosedLoop.of(*lengths, step_tokens=STEP_TOKENS, kv_tokens=kv_tokens)  # type: ignore[misc]
        ttft_s, tpot_s = (float(row[f"silicon_{name}_ms"]) / 1e3 for name in ("ttft", "tpot"))
        return Measurement(model, cost, loop, ttft_s, tpot_s)

    try:
        with path.open(newline="") as file:
            return [measurement(row) for row in csv.DictReader(file)]
    except (OSError, KeyError, ValueError) as error:
        raise SetupError(f"cannot read measurements from {path}: {error!r}") from None


def ratios(rows: Sequence[Measurement], constants: Constants) -> np.ndarray:
    """Predicted over measured, as `[rows, 2]` with TTFT first and TPOT second."""
    costs = {
        cost: WorkerCost(cost.shape, replace(cost.hardware, constants=constants), cost.tp)
        for cost in {row.cost for row in rows}
    }
    predicted = np.array([row.loop.latencies(costs[row.cost]) for row in rows])
    return predicted / [(row.ttft_s, row.tpot_s) for row in rows]


def fit_constants(rows: Sequence[Measurement]) -> Constants:
    def log_errors(constants: Constants) -> np.ndarray:
        return (np.log(ratios(rows, constants)) * (TTFT_WEIGHT, 1)).ravel()

    return solve(Constants(**GUESSES), list(GUESSES), log_errors, PRIOR)


def held_out_ratios(rows: Sequence[Measurement]) -> dict[str, np.ndarray]:
    """The `ratios` of each model, under constants that were fitted to the other models alone."""
    return {
        model: ratios(
            [row for row in rows if row.model == model],
            fit_constants([row for row in rows if row.model != model]),
        )
        for model in sorted({row.model for row in rows})
    }


def main(
    measurements: Annotated[Path, typer.Argument(metavar="CSV")],
    configs: Annotated[Path | None, typer.Option(help="Holds ORG/NAME/config.json for each model.")] = None,
) -> None:
    """Print the fitted constants, and the median errors with each model left out of the fit in turn."""
    try:
        rows = read_measurements(measurements, configs)
        if len({row.model for row in rows}) < 2:
            raise SetupError(f"{measurements} must have at least two models, so that one can be left out")
    except SetupError as error:
        raise SystemExit(f"error: {error}") from None
    constants = fit_constants(rows)
    for name in GUESSES:
        print(f"{name} = {getattr(constants, name):.3g}")
    table = held_out_ratios(rows)
    table |= {"all": np.concatenate(list(table.values())), "all, none left out": ratios(rows, constants)}
    print(f"\n{'model left out':<40}{'rows':>6}{'TPOT':>7}{'TTFT':>7}")
    for name, found in table.items():
        ttft, tpot = np.median(np.abs(found - 1), axis=0)
        print(f"{name:<40}{len(found):>6}{tpot:>7.1%}{ttft:>7.1%}")


if __name__ == "__main__":
    typer.run(main)
