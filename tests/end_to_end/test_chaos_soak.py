"""`baton soak --chaos`, as a user runs it."""

import json
import subprocess

from tests.support.live import BATON


def test_a_short_chaos_soak_passes(tiny_model, tmp_path):
    flags = ["--model", tiny_model, "--duration", "4", "--faults", "2", "--out", tmp_path]
    flags += ["--serve", "--colocated 2 --dtype float32", "--max-drift", "1000", "--concurrency", "4"]
    subprocess.run([*BATON, "soak", "--chaos", *flags], check=True)

    summary = json.loads((tmp_path / "summary.json").read_text())
    passed = {check["name"] for check in summary["checks"] if check["outcome"] == "passed"}
    assert passed >= {"Lost requests", "Corrupted answers", "Page leak", "Recovery", "Process leak"}
    faults = summary["chaos"]["faults"]
    assert summary["passed"] and sorted(fault["kind"] for fault in faults) == ["freeze", "kill"]
    assert all(fault["had_spare"] and fault["replaced_s"] for fault in faults)
    assert faults[0]["worker"] in (tmp_path / "report.html").read_text()
