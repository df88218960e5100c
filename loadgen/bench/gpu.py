"""`make gpu-check`: runs the tests in tests/gpu, and then the timings of `baton bench engine`.

Each part gets a pytest process of its own, because a CUDA fault or a hung NCCL call ruins its whole process.
"""

import argparse
import importlib.util
import os
import sys
from dataclasses import replace
from pathlib import Path

from cluster.errors import BatonError, SetupError
from loadgen.bench.engine.plan import timing_parts
from loadgen.bench.engine.suite import MACHINE, Finding, Part, Save, run_suite
from loadgen.signals import INTERRUPTED, interrupt_on_signal
from workers.process.driver import find_gpus

TESTS = Path(__file__).parents[2] / "tests" / "gpu"
USABLE_MACHINE = replace(MACHINE, function="loadgen.bench.gpu:check_machine")
RUN_TESTS = "loadgen.bench.gpu:run_tests"
RANK_CHECKS = [
    Part("kernels", 50, RUN_TESTS, (f"{TESTS}/test_kernels.py",)),
    Part("products", 100, RUN_TESTS, (f"{TESTS}/test_products.py", "-k", "not model")),
    Part("quantised", 90, RUN_TESTS, (f"{TESTS}/test_products.py", "-k", "model")),
    Part("sampler", 40, RUN_TESTS, (f"{TESTS}/test_sampler.py",)),
    Part("graphs", 40, RUN_TESTS, (f"{TESTS}/test_graphs.py",)),
    Part("memory", 130, RUN_TESTS, (f"{TESTS}/test_memory.py",)),
    Part("logits", 55, RUN_TESTS, (f"{TESTS}/test_logits.py",)),
]
WORKER_CHECKS = [
    Part("link", 35, RUN_TESTS, (f"{TESTS}/test_channel.py",)),
    Part("hand-off", 50, RUN_TESTS, (f"{TESTS}/test_hand_off.py", "-k", "tp1")),
    Part("tp2", 70, RUN_TESTS, (f"{TESTS}/test_hand_off.py", "-k", "tp2")),
    Part("soak", 100, RUN_TESTS, (f"{TESTS}/test_soak.py",)),
]
MODEL_CHECKS = [
    Part(
        "families",
        95,
        RUN_TESTS,
        (f"{TESTS}/test_families.py", f"{TESTS}/test_generic.py", f"{TESTS}/test_embeddings.py"),
    ),
    Part("speculation", 40, RUN_TESTS, (f"{TESTS}/test_speculation.py",)),
    Part("tiers", 80, RUN_TESTS, (f"{TESTS}/test_tiers.py",)),
]
CHECKS = [*RANK_CHECKS, *MODEL_CHECKS, *WORKER_CHECKS]
# Each group's limits add up to less than ten minutes, for machines that cap a job's time.
GROUPS = {"rank": RANK_CHECKS, "models": MODEL_CHECKS, "workers": WORKER_CHECKS, "timings": timing_parts()}
PYTEST_FLAGS = [
    *("-m", "gpu", "-q", "--tb=short"),
    "--capture=no",  # The report keeps the workers' log, which says which transport they chose.
    f"--confcutdir={TESTS}",  # The other tests' fixtures need packages that a GPU image lacks.
    *("-p", "no:cacheprovider", "-W", "ignore::pytest.PytestConfigWarning"),
]


def check_machine(save: Save) -> None:
    """Fails on a machine with a GPU that torch cannot use, where the checks would pass on the CPU instead."""
    from loadgen.bench.engine.part import default_device, describe_machine  # It imports torch.

    gpus = find_gpus()
    if gpus.problem or (gpus.count and default_device().type != "cuda"):
        problem = gpus.problem or "the driver finds a GPU, but torch could not start CUDA"
        save(Finding("torch cannot use the GPU", {"problem": problem}, passed=False))
    describe_machine(save)


def run_tests(save: Save, *selection: str) -> None:
    """Saves each `record_property(name, values)` of a test as a finding, with that test's verdict.

    A test that is skipped becomes a finding too, so that the report shows what did not run.
    """
    import pytest

    class SaveFindings:
        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            if report.skipped:
                assert isinstance(report.longrepr, tuple)
                reason = report.longrepr[2].removeprefix("Skipped: ")
                save(Finding(report.location[2], {"skipped": reason}))
            elif report.when == "call":
                for name, values in report.user_properties:
                    assert isinstance(values, dict)
                    save(Finding(name, values, report.passed and not values.get("fallback")))

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    sys.exit(pytest.main([*PYTEST_FLAGS, *selection], plugins=[SaveFindings()]))


def main() -> None:
    named = GROUPS | {part.name: [part] for group in GROUPS.values() for part in group}
    parser = argparse.ArgumentParser(
        "python3 -m loadgen.bench.gpu", description="Check the CUDA path on this machine, and time it."
    )
    parser.add_argument("--out", type=Path, default=Path("results/gpu-check.json"), help="the JSON to write")
    parser.add_argument("--only", nargs="+", choices=named, default=GROUPS, help="the groups or parts to run")
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, even if the machine has a GPU")
    arguments = parser.parse_args()
    chosen = list(dict.fromkeys(part for name in arguments.only for part in named[name]))
    if arguments.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    interrupt_on_signal()
    try:
        if any(part in CHECKS for part in chosen):
            _require_tests()
        report = run_suite(chosen, arguments.out, MACHINE if arguments.cpu else USABLE_MACHINE)
    except BatonError as error:
        sys.exit(f"gpu-check: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    sys.exit(0 if report.passed else 1)


def _require_tests() -> None:
    if not TESTS.is_dir():
        raise SetupError(f"there is no {TESTS}: run this from a checkout of Baton")
    if not importlib.util.find_spec("pytest"):
        raise SetupError(f"the checks need pytest: run `{sys.executable} -m pip install pytest`")


if __name__ == "__main__":
    main()
