"""`baton plan`."""

from dataclasses import replace
from typing import Annotated

import typer

from loadgen.load.flags import Out, config_flags
from loadgen.simulation.planner.config import SERVE_SETTINGS, PlanConfig


@config_flags(file=True)
def plan(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or a folder. No weights are fetched.")],
    config: PlanConfig,
    out: Out = None,
) -> None:
    """Find the layout of a GPU budget with the most simulated goodput, and write its serve config."""
    from cluster.config.parsing import parse_settings
    from cluster.model.hub import fetch_model
    from loadgen.load.results import make_folder
    from loadgen.report.terminal import progress_bar, say, show_page
    from loadgen.simulation.cost.calibration import choose_hardware
    from loadgen.simulation.cost.model import CostModel
    from loadgen.simulation.cost.shape import read_model_shape
    from loadgen.simulation.planner import results
    from loadgen.simulation.planner.planner import Planner, plan_workload
    from loadgen.simulation.planner.report import plan_page

    # Reading the model takes seconds, so every other input is checked first.
    base = parse_settings({"model": model} | {name: getattr(config, name) for name in SERVE_SETTINGS})
    # A CPU's speed depends on the number of ranks, which is about the same in every layout.
    ranks = replace(base, colocated=config.gpus)
    hardware = choose_hardware(config.gpu, config.calibrate, config.gpus_per_node, ranks)
    workload = plan_workload(config)
    model_folder = fetch_model(model, weights=False)
    shape = read_model_shape(model_folder, base, on_gpu=hardware.on_gpu)
    planner = Planner(config, base, CostModel(shape, hardware), workload)
    folder = make_folder(out, "plan")

    with progress_bar() as update:
        planner.search(update)
    page = plan_page(planner)
    results.save(folder, planner, page)
    show_page(page)
    say(f"Wrote plan.json, report.html and serve.yaml to {folder}")
