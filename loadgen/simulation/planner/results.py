"""What `baton plan` writes: plan.json, the report and the winner's serve config."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from cluster.config import file
from cluster.config.settings import Settings
from loadgen.load.experiment import GOOD_FRACTION, outline
from loadgen.load.results import write_json
from loadgen.report.page import Page
from loadgen.simulation.planner.config import SERVE_SETTINGS
from loadgen.simulation.planner.layouts import Layout
from loadgen.simulation.planner.planner import Planner
from loadgen.simulation.planner.search import Candidate

FORMAT_VERSION = 1


def save(folder: Path, planner: Planner, page: Page) -> None:
    write_json(folder / "plan.json", _plan_json(planner, page))
    (folder / "report.html").write_text(page.html(), encoding="utf-8")
    (folder / "serve.yaml").write_text(_serve_yaml(planner, planner.ranking[0]), encoding="utf-8")


def _serve_settings(planner: Planner, layout: Layout) -> dict[str, object]:
    """The keys of a serve config."""
    given = {name: getattr(planner.base, name) for name in SERVE_SETTINGS}
    return {
        "model": planner.base.model,
        **({} if planner.cost.hardware.on_gpu else {"device": "cpu"}),
        **{name: value for name, value in given.items() if value != getattr(Settings, name)},
        **layout.settings(),
        "max_model_len": planner.estimator.context(layout),
    }


def _serve_yaml(planner: Planner, best: Candidate) -> str:
    config = planner.config
    outcome = f"Simulated goodput: {best.goodput:.3g} requests/s."
    if not best.goodput:
        outcome = "No layout met the targets in simulation, and this one only came nearest."
    comments = [f"Chosen by `baton plan` for {config.gpus} x {planner.cost.hardware.name}. {outcome}"]
    if caveat := planner.cost.shape.caveat:
        comments.append(f"{caveat} Until it can, `baton serve` refuses this file.")
    values = {"format_version": file.FORMAT_VERSION, **_serve_settings(planner, best.layout)}
    return "".join(f"# {comment}\n" for comment in comments) + yaml.safe_dump(values, sort_keys=False)


def offered_rate(planner: Planner) -> float | None:
    """The rate that the user's own workload brings, if `--rate` or a trace states one."""
    config = planner.config
    if not (config.rate or config.trace) or not config.time_scale:
        return None
    if config.rate:
        return config.rate / config.time_scale
    return outline(config, planner.workload, None)["offered_rate"]


def _plan_json(planner: Planner, page: Page) -> dict[str, Any]:
    ranking = planner.ranking
    beaten = [candidate for search in planner.searches for candidate in search.beaten]
    return {
        "format_version": FORMAT_VERSION,
        "simulated": True,
        "model": planner.base.model,
        "gpu": planner.cost.hardware.name,
        "gpus": planner.config.gpus,
        "targets": asdict(planner.config.targets),
        "good_fraction": GOOD_FRACTION,
        "meets_targets": ranking[0].goodput > 0,
        "servable": not planner.cost.shape.caveat,
        "offered_per_s": offered_rate(planner),
        "verdicts": [sentence for _, sentence in page.verdicts],
        "notes": page.notes,
        "candidates": [
            {"goodput_per_s": round(each.goodput, 4), **_described(planner, each)} for each in ranking
        ],
        "beaten": [_described(planner, each) for each in beaten],
        "config": asdict(planner.config),
    }


def _described(planner: Planner, candidate: Candidate) -> dict[str, Any]:
    return {
        "settings": _serve_settings(planner, candidate.layout),
        "gpus": candidate.layout.gpus,
        "kind": candidate.layout.kind,
        "limited_by": candidate.limit,
        "fails_at_per_s": candidate.failed and round(candidate.failed.rate, 4),
        "kv_tokens": planner.estimator.kv_tokens(candidate.layout),
        "runs": [asdict(trial) for _, trial in sorted(candidate.trials.items())],
    }
