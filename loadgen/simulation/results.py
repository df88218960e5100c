"""A simulation's folder. It is that of `baton load`, with additions, and labelled as simulated throughout."""

from dataclasses import asdict, replace
from pathlib import Path

from cluster.config.settings import DECLARATIONS, Settings
from loadgen.load import results
from loadgen.load.results import Result
from loadgen.report.load import load_page
from loadgen.report.page import Page, Section, Table
from loadgen.simulation.config import WITHOUT_EFFECT, SimulationConfig
from loadgen.simulation.cost.model import CostModel
from loadgen.simulation.run import SimulatedStep, WorkerUsage


class SimulatedResult(Result):
    """summary.json. The workers and the scaling are those of the step that its figures come from."""

    simulated: bool
    settings: dict[str, object]
    workers: list[WorkerUsage]
    scaling: list[tuple[float, str]]


def save(
    folder: Path, settings: Settings, cost: CostModel, config: SimulationConfig, steps: list[SimulatedStep]
) -> tuple[SimulatedResult, Page]:
    label = config.label or folder.resolve().name
    gathered, charts = results.gather(
        config, list(steps), settings.model_name, "simulated", _notes(cost, config), label
    )
    shown = next(step for step in steps if step.outline is gathered["workload"])
    result = SimulatedResult(
        **gathered,
        simulated=True,
        settings={name: value for name, value in asdict(settings).items() if not DECLARATIONS[name].secret},
        workers=shown.workers,
        scaling=shown.scaling,
    )
    result["url"] = _describe(settings, cost)  # `baton report` shows this and the notes.
    results.save(folder, result, charts, list(steps))
    page = load_page([(result, charts)])
    sections = [*page.sections[:-1], _workers(shown), _scaling(shown), page.sections[-1]]
    page = replace(page, title=f"Simulated load test: {label}", sections=sections)
    (folder / "report.html").write_text(page.html(), encoding="utf-8")
    return result, page


def _describe(settings: Settings, cost: CostModel) -> str:
    pools = " + ".join(
        f"{least if least == most else f'{least} to {most}'} {role} at TP {settings.tp_of(role)}"
        for role, (least, most) in settings.bounds.items()
    )
    return f"a simulated {cost.hardware.name} cluster ({pools})"


def _notes(cost: CostModel, config: SimulationConfig) -> list[str]:
    source = f"calibrated with {config.calibrate.name}" if config.calibrate else "fitted to other engines"
    notes = [f"Every figure is simulated, not measured: times come from a cost model {source}."]
    if cost.shape.caveat:
        notes.append(cost.shape.caveat)
    if unused := [
        name for name in WITHOUT_EFFECT if getattr(config, name) != getattr(SimulationConfig, name)
    ]:
        notes.append(f"These keys of the load config have no effect on a simulation: {', '.join(unused)}.")
    return notes


def _workers(step: SimulatedStep) -> Section:
    head = ["Worker", "Busy", "Batch", "KV tokens", "Mean KV", "Peak KV", "Preemptions"]
    rows = [
        [
            worker.id,
            f"{worker.busy_share:.0%}",
            f"{worker.counters.step_sequences / max(1, worker.counters.steps):,.1f}",
            f"{worker.kv_tokens:,}",
            f"{worker.mean_kv_share:.0%}",
            f"{worker.peak_kv_share:.0%}",
            f"{worker.counters.preemptions:,.0f}",
        ]
        for worker in step.workers
    ]
    about = "Busy is the time in steps, Batch is their mean size, and KV is the share that requests held."
    return Section("Simulated workers", about, Table(head, rows))


def _scaling(step: SimulatedStep) -> Section:
    rows = [[f"{at:,.1f}", decision] for at, decision in step.scaling]
    return Section("Autoscaling", table=Table(["Seconds", "Decision"], rows, numeric=False))
