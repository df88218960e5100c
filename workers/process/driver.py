"""Whether the installed torch can use this machine's NVIDIA GPUs, and if it cannot, what to install.

torch counts GPUs through NVML, which works with any driver, so it learns of a driver that is too old only
when a rank starts. This module asks the CUDA driver itself and never imports torch. It asks in a short-lived
process, because a process that has started CUDA holds the devices open and cannot fork.
"""

import ctypes
import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

from cluster.errors import SetupError

LIBRARY = "libcuda.so.1"
NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
PROBE_TIMEOUT_S = 60
WHEEL_INDEX = "https://download.pytorch.org/whl"


@dataclass(frozen=True)
class Wheel:
    """A CUDA build of torch. It runs on any driver of its major version of CUDA, or of a later one."""

    tag: str
    cuda: int
    least_driver: int
    capabilities: range


WHEELS = [Wheel("cu130", 13, 580, range(75, 1000)), Wheel("cu126", 12, 525, range(50, 100))]
BLACKWELL, BLACKWELL_CUDA = 100, (12, 8)


@dataclass(frozen=True)
class Driver:
    """What the CUDA driver says of this machine."""

    cuda: int = 0  # the latest CUDA that it supports, such as 12040 for 12.4; 0 if there is no driver
    gpus: int = 0
    capability: int = 0  # of the first GPU, such as 90 for an H100
    error: str = ""  # why it could not start


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None  # such as "13.0"; None in a build for CPUs


@dataclass(frozen=True)
class Gpus:
    count: int = 0  # those that torch would try to use
    problem: str = ""  # why torch cannot use the GPUs that this machine has, and what to do


def find_gpus() -> Gpus:
    driver = _probe()
    if driver.gpus:
        build = installed_torch()
        return Gpus(driver.gpus if build.cuda else 0, _mismatch(driver, build) or _lack_of_compiler())
    if not _has_gpu():
        return Gpus()
    if driver.error:
        return Gpus(0, f"the NVIDIA driver could not start ({driver.error}); see whether `nvidia-smi` works")
    if not driver.cuda:
        return Gpus(
            0,
            f"this machine has an NVIDIA GPU, but {LIBRARY} cannot be loaded; install the driver, or add its "
            "folder to LD_LIBRARY_PATH (on GKE it is /usr/local/nvidia/lib64)",
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return Gpus(0, f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU of this machine")
    return Gpus(
        0, "this machine has an NVIDIA GPU, but its driver finds none; see whether `nvidia-smi` works"
    )


def require_gpus() -> None:
    """For a node that is about to download a model and run it on its GPUs."""
    gpus = find_gpus()
    if gpus.problem or not gpus.count:
        raise SetupError(gpus.problem or "this machine has no NVIDIA GPU")


def installed_torch() -> TorchBuild:
    spec = find_spec("torch")
    if not spec or not spec.origin:
        raise SetupError("torch is not installed")
    facts = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return TorchBuild(facts["__version__"], facts["cuda"])


def _mismatch(driver: Driver, build: TorchBuild) -> str:
    version = tuple(map(int, (build.cuda or "0").split(".")))
    supported, needed = driver.cuda // 1000, version[0]
    too_old = any(wheel.cuda == needed and driver.capability < wheel.capabilities.start for wheel in WHEELS)
    if not needed:
        cause = f"torch {build.version} is built without CUDA, so it cannot use this machine's GPU"
    elif needed > supported:
        cause = (
            f"torch {build.version} is built for CUDA {build.cuda}, but this machine's NVIDIA driver "
            f"supports only CUDA {supported}.{driver.cuda % 1000 // 10}"
        )
    elif too_old or (driver.capability >= BLACKWELL and version < BLACKWELL_CUDA):
        cause = f"CUDA {build.cuda} has no code for this GPU, of compute capability {driver.capability / 10}"
    else:
        return ""
    suitable = [wheel for wheel in WHEELS if driver.capability in wheel.capabilities]
    remedies = [
        f"run `pip install torch=={build.version.partition('+')[0]}+{wheel.tag} "
        f"--index-url {WHEEL_INDEX}/{wheel.tag}`"
        for wheel in suitable
        if wheel.cuda <= supported
    ][:1]
    if needed > supported or not remedies:
        remedies += [f"install driver {wheel.least_driver} or later" for wheel in suitable[:1]]
    return f"{cause}: {', or '.join(remedies) or 'use a newer GPU'}"


def _lack_of_compiler() -> str:
    """Triton builds a C module at its first launch, which is after the weights have loaded."""
    if os.environ.get("BATON_KERNELS"):
        return ""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is none: install gcc or clang, or set CC"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python's headers, which are missing: install python3-dev or python3-devel"
    return ""


def _has_gpu() -> bool:
    """Whether there is a GPU, even if CUDA cannot reach it."""
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    with suppress(OSError, subprocess.SubprocessError):
        return bool(subprocess.check_output(["nvidia-smi", "-L"], timeout=PROBE_TIMEOUT_S).strip())
    return False


def _probe() -> Driver:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        reply = subprocess.check_output(
            [sys.executable, "-P", "-m", __name__], env=environment, timeout=PROBE_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return Driver(error=f"no answer in {PROBE_TIMEOUT_S} s")
    except subprocess.CalledProcessError as error:
        return Driver(error=f"it ended a process with status {error.returncode}")
    return Driver(**json.loads(reply.splitlines()[-1]))


def _ask_driver() -> Driver:
    try:
        cuda = ctypes.CDLL(LIBRARY)
    except OSError:
        return Driver()

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(answer), *arguments)
        return answer.value

    version = ask("cuDriverGetVersion")
    if (status := cuda.cuInit(0)) == NO_DEVICE:
        return Driver(version)
    if status:
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(name))
        return Driver(version, error=name.value.decode() if name.value else f"CUDA error {status}")
    major, minor = (
        ask("cuDeviceGetAttribute", which, ask("cuDeviceGet", 0)) for which in CAPABILITY_ATTRIBUTES
    )
    return Driver(version, ask("cuDeviceGetCount"), 10 * major + minor)


if __name__ == "__main__":
    print(json.dumps(asdict(_ask_driver())))
