"""One part's process: `python -m loadgen.bench.gpu.part FINDINGS MODULE:FUNCTION [ARGUMENT...]`."""

import faulthandler
import json
import math
import os
import pkgutil
import platform
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path

import torch

from loadgen.bench.gpu.suite import Finding


def describe_machine(device: torch.device) -> Iterator[Finding]:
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
    yield Finding("versions", values)


def _exit_with_suite() -> None:
    """Standard input closes when the suite ends, however it ends. A part leads its own process group."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(findings: str, function: str, *arguments: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)
    on_gpu = torch.cuda.is_available()
    os.environ["TRITON_INTERPRET"] = "0" if on_gpu else "1"  # before anything imports Triton
    threading.Thread(target=_exit_with_suite, daemon=True).start()
    torch.manual_seed(0)
    for finding in pkgutil.resolve_name(function)(torch.device("cuda:0" if on_gpu else "cpu"), *arguments):
        for key, value in finding.values.items():
            if isinstance(value, float) and not math.isfinite(value):
                finding.values[key] = str(value)  # JSON has no such number.
        with Path(findings).open("a") as file:
            print(json.dumps(asdict(finding)), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
