"""`make gpu-check` without a GPU, and what its harness does with parts that go wrong."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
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
from loadgen.signals import INTERRUPTED
from tests.loadgen.bench import faulty_parts
from tests.support.fake_driver import install_driver
from tests.support.live import eventually, survivors
from workers.process.driver import NO_DEVICE

CHECKOUT = Path(__file__).parents[3]
NOT_IN_A_BARE_IMAGE = [
    *("ray", "pydantic", "fastapi", "starlette", "uvicorn", "orjson", "grpc_health", "grpc_reflection"),
    *("openai", "pytest_asyncio", "llguidance", "workers.kernels.cpu._native"),
]


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
def test_every_part_runs_in_a_bare_image_and_claims_no_gpu_result(tmp_path):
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
                f"ARGS=--cpu --out {out} --only {' '.join(half)}",
            ],
            cwd=CHECKOUT,
            env=os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"},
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
    assert parts["tp2"]["status"] == "fell back"
    assert parts["tp2"]["findings"][0]["values"] == {
        "devices": "cpu cpu cpu cpu",
        "kernels": "pytorch",
        "transport": "host",
        "fallback": "host ran in place of NCCL",
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], [*CHECKS, *timing_parts()]), (["--only", "kernels", "rank"], gpu.RANK_CHECKS)],
)
def test_every_part_runs_unless_some_are_named(monkeypatch, arguments, expected):
    asked = []
    monkeypatch.setattr(sys, "argv", ["gpu-check", *arguments])
    monkeypatch.setattr(gpu, "run_suite", lambda parts, *_: asked.extend(parts) or suite.Report())
    with pytest.raises(SystemExit, match="1"):
        gpu.main()
    assert asked == expected


def test_a_missing_pytest_is_named_before_any_work(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu-check"])
    monkeypatch.setitem(sys.modules, "pytest", None)
    with pytest.raises(SystemExit, match=r"the checks need pytest: run .* -m pip install pytest"):
        gpu.main()


def test_every_file_of_gpu_tests_belongs_to_a_part():
    files = {Path(each) for part in CHECKS for each in part.arguments if each.endswith(".py")}
    assert files == set(gpu.TESTS.glob("test_*.py"))


def test_each_groups_limits_come_to_under_ten_minutes_and_all_to_under_twenty_three():
    seconds = [sum(part.seconds for part in group) for group in gpu.GROUPS.values()]
    assert suite.MACHINE.seconds + max(seconds) <= 590
    assert suite.MACHINE.seconds + sum(seconds) <= 1330


@pytest.mark.slow
def test_a_gpu_that_torch_cannot_see_fails_the_check_at_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(CHECKOUT)
    install_driver(tmp_path, monkeypatch, status=NO_DEVICE)
    monkeypatch.setattr(sys, "argv", ["gpu-check", "--out", str(tmp_path / "report.json")])
    with pytest.raises(SystemExit, match="1"):
        gpu.main()
    assert "FAILED torch cannot use the GPU" in capsys.readouterr().out
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["passed"], [part["status"] for part in report["parts"]]) == (False, ["failed"])


@pytest.mark.parametrize(("gpus", "passed"), [(1, False), (0, True)])
def test_a_part_that_fell_back_fails_a_run_on_a_gpu(tmp_path, monkeypatch, capsys, gpus, passed):
    outcomes = {
        "machine": ("passed", Finding("versions", {"gpus": gpus})),
        "link": ("fell back", Finding("KV", {"peak_mib": 1.5, "fallback": "gloo ran"}, passed=False)),
    }

    def pretend(part, limit_s):
        status, finding = outcomes[part.name]
        return suite.Outcome(part.name, status, 0, limit_s, [finding], "")

    monkeypatch.setattr(suite, "run_part", pretend)
    assert run_suite([Part("link", 1, "")], tmp_path / "report.json").passed == passed
    printed = capsys.readouterr().out
    assert "FELL BACK KV: peak_mib 1.5, fallback gloo ran" in printed
    assert "Fell back, and so did not pass: link." in printed
    assert "Every part passed" not in printed


NO_GPU_TORCH = """
from types import SimpleNamespace

cuda = SimpleNamespace(is_available=lambda: False)
device = lambda name: SimpleNamespace(type=name)
manual_seed = int
"""


@pytest.fixture
def quick_parts(tmp_path, monkeypatch):
    """Parts that compute nothing get a stand-in for torch, which takes seconds to load."""
    (tmp_path / "torch.py").write_text(NO_GPU_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(CHECKOUT)


OVER_GLOO = """
import pytest
from tests.gpu.devices import expect_nccl

pytestmark = pytest.mark.gpu

@pytest.mark.parametrize("used", [["nccl"], ["nccl", "gloo"]])
def test_link(used, record_property):
    record_property("link", expect_nccl(*used))

def test_fp8():
    pytest.skip("this card has no FP8")
"""


@pytest.mark.slow
def test_a_check_that_used_gloo_or_was_skipped_says_so(tmp_path, quick_parts):
    (tmp_path / "test_link.py").write_text(OVER_GLOO)
    outcome = run_part(Part("link", 0, gpu.RUN_TESTS, (str(tmp_path / "test_link.py"),)), 120)
    assert outcome.status == "fell back", outcome.log
    assert outcome.findings == [
        Finding("link", {"transport": "nccl"}),
        Finding(
            "link", {"transport": "gloo and nccl", "fallback": "gloo and nccl ran in place of NCCL"}, False
        ),
        Finding("test_fp8", {"skipped": "this card has no FP8"}),
    ]
    only_skipped = Part("link", 0, gpu.RUN_TESTS, (str(tmp_path / "test_link.py"), "-k", "fp8"))
    assert run_part(only_skipped, 120).status == "skipped"


def test_no_process_outlives_a_terminated_check(tmp_path):
    """A stand-in for torch hangs on import, after starting a child in a process group of its own."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (tmp_path / "torch.py").write_text(
            "import socket, subprocess, time\n"
            "subprocess.Popen(['sleep', '60'], process_group=0)\n"
            f"socket.create_connection({listener.getsockname()})\n"
            "time.sleep(60)\n"
        )
        check = subprocess.Popen(
            [sys.executable, "-m", gpu.__name__, "--out", tmp_path / "report.json"],
            cwd=CHECKOUT,
            env=os.environ | {"PYTHONPATH": str(tmp_path)},
        )
        listener.settimeout(60)
        listener.accept()[0].close()
    started = psutil.Process(check.pid).children(recursive=True)
    check.terminate()
    assert (len(started), check.wait()) == (2, INTERRUPTED)
    eventually(lambda: not survivors(started), seconds=10)


WRONG_SUM = """
import pytest

@pytest.mark.gpu
@pytest.mark.parametrize("error", [float("inf"), 0.0])
def test_sum(error, record_property):
    record_property("sum", {"error": error})
    assert error == 0
"""


@pytest.mark.slow
def test_a_failure_does_not_hide_the_parts_after_it(tmp_path, quick_parts, capsys):
    (tmp_path / "test_sum.py").write_text(WRONG_SUM)
    parts = [
        Part("crashes", 60, f"{faulty_parts.__name__}:crashes"),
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
def test_a_hung_part_is_ended_with_its_children_and_says_where_it_was(quick_parts, monkeypatch):
    start = subprocess.Popen

    def start_and_let_hang(*arguments, **options):  # however long a busy machine takes to get there
        process = start(*arguments, **options)
        listener.accept()[0].close()
        return process

    monkeypatch.setattr(subprocess, "Popen", start_and_let_hang)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(120)
        outcome = run_part(
            Part("hangs", 0, f"{faulty_parts.__name__}:hangs", (str(listener.getsockname()[1]),)), 0.1
        )
    assert outcome.status == "timed out"
    assert "in hangs" in outcome.log
    children = [child for child in psutil.process_iter() if child.pid == outcome.findings[0].values["pid"]]
    _, left = psutil.wait_procs(children, timeout=5)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in left)


def test_an_unwritable_report_is_refused_before_any_work(tmp_path):
    with pytest.raises(SetupError, match="cannot write"):
        run_suite(CHECKS, tmp_path)
