"""The CPU kernels in every build that this machine can run, and a process for the Triton kernels.

The "wide" build is the portable one compiled with the AVX-512 shapes, so that those run on any processor.
"""

import importlib.util
import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from tests.support.triton_process import run_with_triton
from workers.kernels import cpu

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")


@pytest.fixture
def run():
    return run_with_triton


@pytest.fixture(scope="session")
def wide_module(tmp_path_factory):
    sources = Path(importlib.util.find_spec("workers.kernels.cpu").origin).with_name("native")
    library = tmp_path_factory.mktemp("wide") / "_native.so"
    subprocess.run(
        [
            *shlex.split(os.environ.get("LDSHARED") or sysconfig.get_config_var("LDSHARED")),
            *("-O0", "-w", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"),
            *("-DLANES=16", "-DTILE_ROWS=12", "-Davx2_build=portable_build", "-Davx512_build=portable_build"),
            *("-D_GNU_SOURCE", "-include", Path(__file__).with_name("emulated_amx.h")),
            *(f"-I{sysconfig.get_path('include')}", sources / "module.c", sources / "portable.c"),
            *("-lm", "-o", library),
        ],
        check=True,
    )
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("wide._native", library))


@pytest.fixture(params=[*cpu.runnable_isas(), "wide"])
def kernels(request, monkeypatch):
    if request.param != "wide":
        return cpu.CpuKernels(request.param)
    monkeypatch.setattr(cpu.library, "native", request.getfixturevalue("wide_module"))
    return cpu.CpuKernels("portable")


@pytest.fixture(params=["AVX512-BF16", "AMX"])
def paired_kernels(request, wide_module, monkeypatch):
    """As on a processor with these instructions, which the wide build spells out."""
    monkeypatch.setattr(cpu.library, "native", wide_module)
    monkeypatch.setattr(wide_module, "BUILDS", [("avx512", *wide_module.BUILDS[0][1:])])
    monkeypatch.setattr(wide_module, "request_amx", lambda: request.param == "AMX")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True, "amx_bf16": True})
    return cpu.CpuKernels("avx512")


@pytest.fixture
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
