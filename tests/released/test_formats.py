"""The version-1 files. Today's code must read the stored ones whole, and write every key that they have."""

import html
import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from cluster.config.file import read_config
from cluster.config.parsing import canonical_keys, parse_settings
from tests.released import ROOT, STORED, runs
from tests.released.stand_in import stand_in, stand_ins_for_clusters

QUICK_BENCHMARKS = ("batching", "goodput", "prefix")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BATON_API_KEY", raising=False)


@pytest.fixture
def model():
    runs.write_weightless_model("tiny")


@pytest.fixture
def server():
    with stand_in() as running:
        yield running


def read(path):
    text = Path(path).read_text()
    return list(map(json.loads, text.splitlines())) if str(path).endswith(".jsonl") else json.loads(text)


def keys(value, path=""):
    """Every key's path. The items of a list are pooled, because their number may vary from run to run."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, f"{path}[]")}
    if isinstance(value, dict):
        return {key for name in value for key in (f"{path}.{name}", *keys(value[name], f"{path}.{name}"))}
    return set()


def assert_keys_kept(name, today):
    released = read(STORED / name)
    assert keys(released) - keys(today) == set(), f"{name} has keys that are no longer written"
    if isinstance(released, dict):
        assert today["format_version"] == released["format_version"] == 1


@pytest.mark.parametrize("name", ["defaults", "disaggregated", "colocated"])
def test_a_serve_config_gives_the_same_settings(name):
    released = read(STORED / f"serve/{name}.json")
    today = asdict(parse_settings(read_config(STORED / f"serve/{name}.yaml")))
    for key, value in released.items():
        (field,) = canonical_keys({key: "any value"})
        assert today[field] == value, key


def test_a_load_config_gives_the_same_run_and_its_results_keep_their_keys(model, server):
    shutil.copy(STORED / "load.yaml", ".")
    runs.baton(runs.LOAD.format(url=server.url))
    released, today = read(STORED / "load/summary.json"), read("load/summary.json")
    assert (released["config"] | {"url": server.url}).items() <= today["config"].items()
    for figure in ("requests", "prompt_tokens", "output_tokens"):
        assert today[figure] == released[figure]
    for name in ("load/summary.json", "load/charts.json", "load/requests.jsonl"):
        assert_keys_kept(name, read(name))


def test_stored_load_results_can_be_reported():
    runs.baton(f"report '{STORED / 'load'}' --out page.html")
    page, summary = html.unescape(Path("page.html").read_text()), read(STORED / "load/summary.json")
    assert all(note in page for note in summary["notes"])
    assert f"{summary['output_tokens_per_s']:,.0f}" in page
    assert page.count("<svg") >= 15  # The release draws this many charts from these files.


def test_soak_results_keep_their_keys(model, server):
    runs.baton(runs.SOAK.format(url=server.url))
    today = read("soak/summary.json")
    # `counts` has a key for each kind of request that was sent, and a short soak may not reach every kind.
    assert today["counts"]["normal"] > 0
    today["counts"] = read(STORED / "soak/summary.json")["counts"]
    assert_keys_kept("soak/summary.json", today)


def test_a_stored_batch_job_resumes(server):
    shutil.copytree(STORED / "batch", ".", dirs_exist_ok=True)
    *done, _ = Path("out.jsonl").read_text().splitlines(keepends=True)
    Path("out.jsonl").write_text("".join(done))
    output = runs.baton(runs.BATCH.format(url=server.url))
    assert "3 rows, 1 with an error" in output
    assert len(server.prompts) == 1
    assert read("out.jsonl") == read(STORED / "batch/out.jsonl")


def test_a_new_batch_job_writes_the_same_files(server):
    shutil.copy(STORED / "batch/in.jsonl", ".")
    runs.baton(runs.BATCH.format(url=server.url))
    assert_keys_kept("batch/out.jsonl", read("out.jsonl"))
    assert read(STORED / "batch/out.jsonl.progress").items() <= read("out.jsonl.progress").items()


def test_fit_keeps_its_keys(model):
    assert_keys_kept("fit.json", json.loads(runs.baton(runs.FIT)))


def run_benchmark(name):
    with stand_ins_for_clusters():
        runs.baton(f"bench {name} {runs.BENCHMARKS[name]}")
    return read(f"{name}.json")


@pytest.mark.parametrize("name", QUICK_BENCHMARKS)
def test_a_benchmark_keeps_its_keys(model, name):
    assert_keys_kept(f"bench/{name}.json", run_benchmark(name))


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in runs.BENCHMARKS if name not in QUICK_BENCHMARKS])
def test_a_benchmark_that_times_this_machine_keeps_its_keys(name):
    from tests.support.checkpoints import tiny_checkpoint  # Imports transformers.

    tiny_checkpoint("tiny")
    assert_keys_kept(f"bench/{name}.json", run_benchmark(name))


@pytest.mark.long
def test_gpu_check_keeps_its_keys(tmp_path):
    arguments = f"ARGS=--only link --out {tmp_path}/gpu-check.json"
    subprocess.run(["make", "gpu-check", arguments, f"CHECK_PYTHON={sys.executable}"], cwd=ROOT, check=True)
    assert_keys_kept("gpu-check.json", read("gpu-check.json"))
