"""`baton soak --chaos`, as a user runs it."""

import json
import subprocess
from itertools import product

import pytest

from tests.support.live import BATON


@pytest.mark.long
def test_a_short_chaos_soak_passes(tiny_model, tmp_path):
    flags = [
        "--model",
        tiny_model,
        "--duration",
        "4",
        "--faults",
        "2",
        "--targets",
        "ranks",
        "--out",
        tmp_path,
    ]
    flags += ["--serve", "--colocated 2 --dtype float32", "--max-drift", "1000", "--concurrency", "4"]
    subprocess.run([*BATON, "soak", "--chaos", *flags], check=True)

    summary = json.loads((tmp_path / "summary.json").read_text())
    passed = {check["name"] for check in summary["checks"] if check["outcome"] == "passed"}
    assert passed >= {"Lost requests", "Corrupted answers", "Page leak", "Recovery", "Process leak"}
    faults = summary["chaos"]["faults"]
    assert summary["passed"] and sorted(fault["kind"] for fault in faults) == ["freeze", "kill"]
    assert all(fault["had_spare"] and fault["replaced_s"] for fault in faults)
    assert faults[0]["worker"] in (tmp_path / "report.html").read_text()


@pytest.mark.long
def test_a_chaos_soak_survives_dead_and_frozen_supervisors_and_control_planes(tiny_model, tmp_path):
    targets = ["supervisor", "control-plane"]
    flags = ["--model", tiny_model, "--duration", "20", "--faults", "4", "--targets", ",".join(targets)]
    flags += ["--serve", "--colocated 2 --dtype float32", "--max-drift", "1000", "--out", tmp_path]
    subprocess.run([*BATON, "soak", "--chaos", *flags], check=True)

    summary = json.loads((tmp_path / "summary.json").read_text())
    faults = {(fault["kind"], fault["target"]) for fault in summary["chaos"]["faults"] if fault["replaced_s"]}
    assert summary["passed"] and faults == set(product(("kill", "freeze"), targets))
