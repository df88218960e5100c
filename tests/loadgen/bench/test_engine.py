import json

import pytest
from typer.testing import CliRunner

from cluster.errors import SetupError
from loadgen.bench.cli import app
from loadgen.bench.engine.suite import NO_GPU


@pytest.mark.slow
def test_one_rank_is_timed_beside_the_measured_rates(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    out = tmp_path / "engine.json"
    run = CliRunner().invoke(app, ["engine", "--shape", "70b-tp2", "--out", str(out)])
    assert run.exit_code == 0, run.output
    assert NO_GPU in run.output
    _, part, quantised = json.loads(out.read_text())["parts"]
    assert (part["name"], quantised["name"]) == ("engine-70b-tp2", "engine-70b-tp2-fp8")
    found = {finding["name"]: finding["values"] for finding in part["findings"]}
    assert found["model"]["shape"] == "a tiny stand-in"

    # Worked by hand for rank 0 of the stand-in: 2 layers, hidden 64, 2 heads and 1 KV head of 16, MLP 48.
    layers, head = 2 * 64 * (64 + 32 + 3 * 48 + 2) + 64, 151 * 64
    item_bytes = found["model"]["weights_gib"] * 2**30 / (layers + 2 * head)
    assert item_bytes in (2, 4)
    rates, decode, prefill = (
        found[n] for n in ("measured rates", "decode, batch 8, context 32", "prefill, 64 tokens")
    )
    bytes_read = decode["ms"] / decode["times_memory_floor"] * rates["copy_gb_per_s"] * 1e6
    assert bytes_read == pytest.approx((layers + head + 8 * 32 * 2 * 2 * 16) * item_bytes)
    operations = prefill["ms"] * prefill["share_of_matmul_rate"] * rates["matmul_tflops"] * 1e9
    assert operations == pytest.approx(2 * (64 * layers + head + 2 * 2 * 16 * 64**2))


def test_an_unknown_shape_is_refused():
    with pytest.raises(SetupError, match="unknown shape '7b'; choose from 8b, 70b-tp2"):
        CliRunner().invoke(app, ["engine", "--shape", "7b"], catch_exceptions=False)
