"""`make gpu-check` without a GPU, and what its harness does with parts that go wrong."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from cluster.errors import SetupError
from loadgen.bench import gpu
from loadgen.bench.engine import suite
from loadgen.bench.engine.plan import timing_parts
from loadgen.bench.engine.suite import Finding, Part, run_part, run_suite
from loadgen.bench.gpu import CHECKS

CHECKOUT = Path(__file__).parents[3]
NOT_IN_A_BARE_IMAGE = [
    *("ray", "pydantic", "fastapi", "starlette", "uvicorn", "orjson", "grpc_health", "grpc_reflection"),
    *("openai", "pytest_asyncio", "llguidance", "workers.kernels.cpu._native"),
]


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
def test_every_part_passes_in_a_bare_image_and_claims_no_gpu_result(tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({NOT_IN_A_BARE_IMAGE}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    names = [part.name for part in (*CHECKS, *timing_parts())]

    def check(half):
        out = tmp_path / f"{half[0]}.json"
        run = subprocess.run(
            [
                "make",
                "gpu-check",
                f"CHECK_PYTHON={sys.executable}",
                f"ARGS=--out {out} --only {' '.join(half)}",
            ],
            cwd=CHECKOUT,
            env=os.environ
            | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stdout + run.stderr
        assert suite.NO_GPU in run.stdout
        report = json.loads(out.read_text())
        assert (report["format_version"], report["passed"], report["gpu_result"]) == (1, True, False)
        assert [part["name"] for part in report["parts"]] == [suite.MACHINE.name, *half]
        assert "target_met" not in out.read_text()
        return report["parts"]

    with ThreadPoolExecutor() as pool:  # A part keeps only one core busy.
        parts = {part["name"]: part for half in pool.map(check, (names[::2], names[1::2])) for part in half}
    assert parts["tp2"]["findings"][0]["values"] == {"devices": "cpu cpu cpu cpu", "kernels": "pytorch"}


def test_every_part_runs_unless_some_are_named(monkeypatch):
    asked = []
    monkeypatch.setattr(sys, "argv", ["gpu-check"])
    monkeypatch.setattr(gpu, "run_suite", lambda parts, _: asked.extend(parts) or suite.Report())
    with pytest.raises(SystemExit, match="1"):
        gpu.main()
    assert asked == [*CHECKS, *timing_parts()]


def test_a_missing_pytest_is_named_before_any_work(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu-check"])
    monkeypatch.setitem(sys.modules, "pytest", None)
    with pytest.raises(SystemExit, match=r"the checks need pytest: run .* -m pip install pytest"):
        gpu.main()


def test_every_file_of_gpu_tests_belongs_to_a_part():
    assert {Path(part.arguments[0]) for part in CHECKS} == set(gpu.TESTS.glob("test_*.py"))


def test_the_limits_come_to_under_eight_minutes():
    assert sum(part.seconds for part in (suite.MACHINE, *CHECKS, *timing_parts())) <= 470


WRONG_SUM = """
import pytest

@pytest.mark.gpu
@pytest.mark.parametrize("error", [float("inf"), 0.0])
def test_sum(error, record_property):
    record_property("sum", {"error": error})
    assert error == 0
"""


def crashes(save):
    save(Finding("before", {}))
    raise RuntimeError("the card fell off the bus")


def hangs(save, port):
    child = subprocess.Popen(["sleep", "600"])
    save(Finding("child", {"pid": child.pid}))
    socket.create_connection(("127.0.0.1", int(port))).close()
    threading.Event().wait()


@pytest.mark.slow
def test_a_failure_does_not_hide_the_parts_after_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(CHECKOUT)
    (tmp_path / "test_sum.py").write_text(WRONG_SUM)
    parts = [
        Part("crashes", 60, f"{__name__}:crashes"),
        Part("wrong", 60, gpu.RUN_TESTS, (str(tmp_path / "test_sum.py"),)),
    ]
    report = run_suite(parts, tmp_path / "report.json")
    _, crashed, mistaken = report.parts
    assert not report.passed
    assert (crashed.status, crashed.findings) == ("failed", [Finding("before", {})])
    assert mistaken.status == "failed"
    assert mistaken.findings == [Finding("sum", {"error": "inf"}, False), Finding("sum", {"error": 0}, True)]
    assert "fell off the bus" in capsys.readouterr().out


@pytest.mark.slow
def test_a_hung_part_is_ended_with_its_children_and_says_where_it_was(monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    start = subprocess.Popen

    def start_and_let_hang(*arguments, **options):  # however long a busy machine takes to get there
        process = start(*arguments, **options)
        listener.accept()[0].close()
        return process

    monkeypatch.setattr(subprocess, "Popen", start_and_let_hang)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(120)
        outcome = run_part(Part("hangs", 0, f"{__name__}:hangs", (str(listener.getsockname()[1]),)), 0.1)
    assert outcome.status == "timed out"
    assert "in hangs" in outcome.log
    children = [child for child in psutil.process_iter() if child.pid == outcome.findings[0].values["pid"]]
    _, left = psutil.wait_procs(children, timeout=5)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in left)


def test_an_unwritable_report_is_refused_before_any_work(tmp_path):
    with pytest.raises(SetupError, match="cannot write"):
        run_suite(CHECKS, tmp_path)
