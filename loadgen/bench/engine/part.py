"""The process of one part: `python -m loadgen.bench.engine.part FINDINGS MODULE:FUNCTION [ARGUMENT...]`."""

import faulthandler
import json
import math
import os
import pkgutil
import platform
import signal
import sys
import threading
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path

import torch

from loadgen.bench.engine.suite import Finding, Save


def default_device() -> torch.device:
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def choose_triton_mode() -> None:
    """Triton reads this variable once, so call this before anything imports it."""
    os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"


def describe_machine(save: Save) -> None:
    device = default_device()
    values: dict[str, float | str | bool] = {"gpus": 0, "python": platform.python_version()}
    for package in ("torch", "triton", "transformers"):
        values[package] = next((found.version for found in distributions(name=package)), "missing")
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        values |= {
            "gpus": torch.cuda.device_count(),
            "card": card.name,
            "memory_gib": card.total_memory / 2**30,
            "cuda": str(torch.version.cuda),
            "nccl": ".".join(map(str, torch.cuda.nccl.version())),
        }
    save(Finding("versions", values))


def _exit_with_suite() -> None:
    """Kills this part's process group once standard input closes, which it does however the suite ends."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(findings: str, function: str, *arguments: str) -> None:
    def save(finding: Finding) -> None:
        for key, value in finding.values.items():
            if isinstance(value, float) and not math.isfinite(value):
                finding.values[key] = str(value)  # JSON has no infinity or NaN.
        with Path(findings).open("a") as file:
            print(json.dumps(asdict(finding)), file=file)

    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)
    choose_triton_mode()
    threading.Thread(target=_exit_with_suite, daemon=True).start()
    torch.manual_seed(0)
    pkgutil.resolve_name(function)(save, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
