import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

from cluster.config.settings import Settings
from loadgen.simulation.config import SimulationConfig
from loadgen.simulation.cost import fit
from loadgen.simulation.cost.closed_loop import ClosedLoop
from loadgen.simulation.cost.hardware import Constants
from loadgen.simulation.experiment import simulate_experiment
from tests.loadgen.simulation.costs import llama_70b
from tests.support.checkpoints import LLAMA_70B

COLUMNS = "model_path,system,precision,tp_size,isl,osl,batch_size,silicon_ttft_ms,silicon_tpot_ms"
MODELS = {"a/large": LLAMA_70B, "a/small": {"model_type": "llama"}, "b/experts": {"model_type": "mixtral"}}
TRUTH = replace(Constants(**fit.GUESSES), memory_share=0.6, compute_share=0.5)


@pytest.fixture
def measurements(tmp_path):
    """A CSV of what an engine with the constants `TRUTH` would measure."""
    for name, config in MODELS.items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    grid = itertools.product(MODELS, ["h100_sxm"], ["", "fp8"], [4], [128, 4096], [256], [4, 64])
    lines, path = [",".join(map(str, row)) for row in grid], tmp_path / "serving.csv"
    path.write_text("\n".join([COLUMNS, *(f"{line},1,1" for line in lines)]))
    times = fit.ratios(fit.read_measurements(path, tmp_path), TRUTH)
    rows = [f"{line},{ttft},{tpot}" for line, (ttft, tpot) in zip(lines, times, strict=True)]
    path.write_text("\n".join([COLUMNS, *rows]))
    return path


def test_the_fit_finds_the_constants_despite_an_outlier(measurements, monkeypatch):
    monkeypatch.setattr(fit, "PRIOR", 2)  # The usual one suits hundreds of rows.
    rows = fit.read_measurements(measurements, measurements.parent)
    found = fit.fit_constants([*rows, replace(rows[0], tpot_s=10 * rows[0].tpot_s)])
    assert (found.memory_share, found.compute_share) == pytest.approx((0.6, 0.5), rel=0.06)


def test_a_model_that_is_left_out_has_no_say_in_its_own_prediction(measurements):
    rows = fit.read_measurements(measurements, measurements.parent)
    slower = [replace(row, tpot_s=2 * row.tpot_s) if row.model == "a/small" else row for row in rows]
    before, after = fit.held_out_ratios(rows), fit.held_out_ratios(slower)
    np.testing.assert_allclose(after["a/small"] * (1, 2), before["a/small"])
    assert not np.allclose(after["a/large"], before["a/large"], rtol=0.01)


def test_the_command_prints_the_constants_and_each_models_errors(measurements, capsys):
    fit.main(measurements, measurements.parent)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(" = ")[0] for line in lines[: len(fit.GUESSES)]] == list(fit.GUESSES)
    assert [line.split()[:2] for line in lines[-5:-1]] == [*([name, "8"] for name in MODELS), ["all", "24"]]

    measurements.write_text("model_path\na/small")
    with pytest.raises(SystemExit, match=r"cannot read measurements from .*KeyError"):
        fit.main(measurements, measurements.parent)


@pytest.mark.parametrize(("streams", "prompt", "output"), [(4, 512, 64), (16, 4096, 64), (32, 1024, 32)])
def test_the_closed_form_is_near_the_simulators_tpot(streams, prompt, output):
    """The closed form is for any engine, so the two may differ by one prompt step in a short answer."""
    cost, settings = llama_70b(), Settings(colocated=1, tp=4, max_step_tokens=8192)
    load = SimulationConfig(
        requests=10 * streams, concurrency=streams, prompt_tokens=str(prompt), output_tokens=str(output)
    )
    (step,) = simulate_experiment(settings, cost, load, 8192)
    worker = cost.worker(4)
    loop = ClosedLoop.of(streams, prompt, output, 8192, worker.kv_tokens(settings, "colocated"))
    assert 1e3 * loop.latencies(worker)[1] == pytest.approx(step.summary["tpot_ms"]["p50"], rel=0.2)
