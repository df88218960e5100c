"""A machine with an NVIDIA driver, for the processes that a test starts: a libcuda and an nvidia-smi."""

import os
import subprocess
import sys

import pytest

from workers.process import driver

SOURCE = """
int cuDriverGetVersion(int *version) { *version = CUDA; return 0; }
int cuInit(unsigned flags) { return STATUS; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_SYSTEM_NOT_READY"; return 0; }
int cuDeviceGetCount(int *count) { *count = GPUS; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? CAPABILITY / 10 : attribute == 76 ? CAPABILITY % 10 : -1;
    return 0;
}
"""


def install_driver(folder, monkeypatch, cuda=13000, gpus=1, capability=90, status=0):
    """With `cuda=None`, nvidia-smi lists a GPU but the library cannot be loaded."""
    if sys.platform != "linux":
        pytest.skip("NVIDIA's driver is faked only on Linux")
    library = folder / driver.LIBRARY
    if cuda:
        facts = [f"-DCUDA={cuda}", f"-DGPUS={gpus}", f"-DCAPABILITY={capability}", f"-DSTATUS={status}"]
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library, *facts]
        subprocess.run(command, input=SOURCE, text=True, check=True)
    else:
        library.write_text("The loader stops at this file, and so never finds a real driver." * 2)
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{'echo GPU 0: NVIDIA H100' if gpus else 'exit 6'}\n")
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def install_torch(monkeypatch, version, cuda):
    monkeypatch.setattr(driver, "installed_torch", lambda: driver.TorchBuild(version, cuda))
