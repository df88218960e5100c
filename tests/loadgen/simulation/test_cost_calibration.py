import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from cluster.config.settings import Settings
from cluster.errors import SetupError
from loadgen.bench.cli import app
from loadgen.bench.engine import calibration as bench
from loadgen.bench.engine import suite
from loadgen.bench.engine.shapes import DEFAULT_MODEL_SHAPE, SHAPES
from loadgen.simulation.cost import calibration
from loadgen.simulation.cost.calibration import choose_hardware
from loadgen.simulation.cost.hardware import Constants, Hardware
from loadgen.simulation.cost.model import WorkerCost
from loadgen.simulation.cost.shape import shape_from_config
from tests.support.checkpoints import LLAMA_70B, TINY_CONFIG
from workers.kernels.reference import ReferenceKernels

SMALL = DEFAULT_MODEL_SHAPE.config
ONE_THREAD = Hardware(calibration.CPU, Constants(compute_share=0.4, overlap=4), on_gpu=False)
TWO_THREADS = replace(ONE_THREAD, constants=Constants(memory_share=1.2, compute_share=0.8, overlap=4))


def seconds(config, hardware, sequences, query, context, tp=1, dtype="auto"):
    cost = WorkerCost(shape_from_config(config, dtype), hardware, tp)
    return cost.step_seconds(np.full(sequences, query), np.full(sequences, context), sequences)


def write_report(path, findings):
    path.write_text(json.dumps({"format_version": 1, "parts": [{"findings": findings}]}))
    return path


def write_timings(path, config, by_threads, device="cpu", dtype="float32", cores=2, tp=1):
    """What `baton bench engine` would write on this hardware."""
    about = {"device": device, "memory_gib": 40, "cores": cores, "dtype": dtype, "tp": tp}
    findings = [("calibration", about | {"config": json.dumps(config)})]
    for threads, hardware in by_threads.items():
        for kind in bench.step_kinds(*Settings().step_size(hardware.on_gpu), 8192):
            ms = 1e3 * seconds(config, hardware, *kind, tp, dtype)
            findings.append(("step", {"threads": threads, **kind._asdict(), "ms": ms}))
        findings += [("host", {"threads": threads, "sequences": n, "ms": 1 + n / 10}) for n in (1, 32)]
    return write_report(path, [{"name": name, "values": values} for name, values in findings])


@pytest.fixture
def cpu_file(tmp_path):
    return write_timings(tmp_path / "engine.json", SMALL, {1: ONE_THREAD, 2: TWO_THREADS})


def test_one_ranks_timings_on_a_gpu_carry_over_to_another_model_and_tp(tmp_path):
    truth = replace(Hardware.named("l40s"), constants=Constants(memory_share=0.5, compute_share=0.4))
    lone_rank = replace(
        truth, card=replace(truth.card, link_gb_per_s=1e9), constants=replace(truth.constants, all_reduce_s=0)
    )
    path = write_timings(tmp_path / "f", SHAPES["8b"].config, {1: lone_rank}, "NVIDIA L40S", "bfloat16", tp=2)
    found = choose_hardware(None, path)
    assert (found.name, found.on_gpu, found.card.memory_gib) == ("l40s", True, 40)
    for kind in [(48, 1, 3000), (1, 1500, 6000)]:
        assert seconds(LLAMA_70B, found, *kind, 8) == pytest.approx(seconds(LLAMA_70B, truth, *kind, 8), 0.03)
    assert WorkerCost(shape_from_config(LLAMA_70B), found, 8).host_seconds(100) == pytest.approx(0.011)


def test_a_card_that_is_not_known_needs_the_name_of_one_that_is(tmp_path):
    path = write_timings(tmp_path / "f", SMALL, {1: Hardware.named("t4")}, "Tesla V100", "float16")
    with pytest.raises(SetupError, match="links of a Tesla V100 are not known"):
        choose_hardware(None, path)
    assert choose_hardware("t4", path).name == "t4"


@pytest.mark.parametrize(
    ("settings", "truth", "slowdown"),
    [
        (Settings(colocated=1, threads=1), ONE_THREAD, 1),  # The router has a core to itself.
        (Settings(), ONE_THREAD, 2 / (2 - calibration.RAY_CORES)),
        (Settings(colocated=1), TWO_THREADS, 2 / (2 - calibration.RAY_CORES)),
        (Settings(colocated=4), ONE_THREAD, 4 / (2 - calibration.RAY_CORES)),
    ],
)
def test_a_cpu_cluster_gets_its_ranks_thread_count_and_shares_the_cores(cpu_file, settings, truth, slowdown):
    found = choose_hardware(None, cpu_file, settings=settings)
    expected = slowdown * seconds(SMALL, truth, 12, 1, 300, dtype="float32")
    assert seconds(SMALL, found, 12, 1, 300) == pytest.approx(expected, rel=0.03)
    cost = WorkerCost(shape_from_config(SMALL), found, 1)
    assert (cost.host_seconds(10) > 0.0021) == (slowdown > 1)
    assert not cost.on_gpu
    assert cost.kv_tokens(replace(settings, max_model_len=512), "colocated") == 64 * 512


@pytest.mark.parametrize(
    ("gpu", "settings", "message"),
    [
        ("h100", Settings(), "says nothing about a GPU"),
        (None, Settings(threads=3), "1 or 2 thread.*--threads 3"),
        (None, Settings(dtype="bfloat16"), "timings for float32.*--dtype bfloat16"),
    ],
)
def test_a_cpus_timings_are_refused_for_what_was_not_timed(cpu_file, gpu, settings, message):
    with pytest.raises(SetupError, match=message):
        choose_hardware(gpu, cpu_file, settings=settings)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"calibration"', '"model"'),
        ('"host"', '"other"'),
        ('"ms": ', '"ms": -'),
        ('version": 1', 'version": 2'),
    ],
)
def test_a_file_without_whole_timings_is_refused(cpu_file, old, new):
    cpu_file.write_text(cpu_file.read_text().replace(old, new))
    with pytest.raises(SetupError, match="has no complete calibration; write one with `baton bench engine"):
        choose_hardware(None, cpu_file)


def test_the_benchmark_times_a_models_shape_for_a_calibration(tmp_path, monkeypatch):
    def run_here(parts, out):
        (part,), findings = parts, []
        bench.time_steps(findings.append, *part.arguments)
        write_report(out, [asdict(finding) for finding in findings])
        return suite.Report(passed=True)

    threads = torch.get_num_threads()
    monkeypatch.setattr(suite, "run_suite", run_here)
    monkeypatch.setattr(bench, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(bench, "ROUNDS", range(1, 1))
    config = TINY_CONFIG | {"model_type": "qwen3", "max_position_embeddings": 512, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = f"--model {tmp_path} --threads {threads} --dtype float32 --tp 2 --out {tmp_path}/out.json"
    assert CliRunner().invoke(app, ["engine", *flags.split()], catch_exceptions=False).exit_code == 0

    timings = calibration.read_timings(tmp_path / "out.json")
    assert (timings.device, timings.tp, timings.shape) == ("cpu", 2, shape_from_config(config, "float32"))
    assert timings.steps[threads][:, :3].max(axis=0).tolist() == [64, 256, 512]
    found = choose_hardware(None, tmp_path / "out.json", settings=Settings(threads=threads))
    assert 0 < seconds(config, found, 1, 1, 64) < seconds(config, found, 64, 1, 512)


def test_random_weights_are_rounded_as_a_bfloat16_checkpoints_are():
    linear = bench._RoundedWeights(ReferenceKernels()).linear(torch.tensor([[1 + 2**-12]]), None)
    assert linear(torch.ones(1, 1)).item() == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--threads 0", "--threads"), ("--dtype int8", "--dtype"), ("--model {} --tp 5", "4 attention heads")],
)
def test_the_benchmark_refuses_bad_flags_before_it_starts(tmp_path, flags, message):
    (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG | {"model_type": "llama"}))
    with pytest.raises(SetupError, match=message):
        CliRunner().invoke(app, ["engine", *flags.format(tmp_path).split()], catch_exceptions=False)
