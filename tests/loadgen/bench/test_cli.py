"""The commands of `baton bench`, short of running a benchmark."""

import json
import signal
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from loadgen.bench.cli import app
from loadgen.bench.cli.recording import recording
from loadgen.bench.outcome import Outcome


@pytest.fixture(autouse=True)
def restore_signal_handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def test_the_commands_import_nothing_heavy():
    code = "import sys, loadgen.bench.cli, deploy.cli.load, deploy.cli.soak; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "numpy", "aiohttp", "pydantic"}.isdisjoint(imported)


@pytest.mark.parametrize("flags", [("--tpot-ms", "--max-itl-ms"), ("--mean-gap-ms", "--longest-gap-ms")])
def test_the_goodput_limits_have_two_spellings(flags, tmp_path, monkeypatch):
    setups = []
    monkeypatch.setattr("loadgen.bench.paired.goodput.compare", lambda setup, *_: setups.append(setup))
    CliRunner().invoke(app, ["goodput", flags[0], "7", flags[1], "9", "--out", str(tmp_path)])
    assert [(setup.tpot_ms, setup.max_itl_ms) for setup in setups] == [(7, 9)]


def test_a_terminated_benchmark_keeps_its_finished_rounds(tmp_path):
    with pytest.raises(typer.Exit) as ending, recording("peers", tmp_path) as (_, keep):
        keep(Outcome({"trials": [1]}))
        signal.raise_signal(signal.SIGTERM)
    assert ending.value.exit_code == 130
    assert json.loads((tmp_path / "peers.json").read_text()) == {"format_version": 1, "trials": [1]}
