"""The CPU kernels compile for Arm. A build that fails is silent, and only makes the server slow."""

import shutil
import subprocess
from pathlib import Path

import pytest

from workers.kernels import cpu

pytestmark = pytest.mark.long

CLANG = ["clang", "--target=aarch64-linux-gnu"]


@pytest.mark.parametrize(
    ("compiler", "has_sdot"),
    [(["aarch64-linux-gnu-gcc"], True), ([*CLANG, "-mcpu=neoverse-n1"], True), (CLANG, False)],
    ids=["gcc", "clang", "clang for Armv8.0"],
)
def test_the_portable_build_assembles_for_arm(tmp_path, compiler, has_sdot):
    if missing := [tool for tool in (compiler[0], "aarch64-linux-gnu-gcc") if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")
    source, built = Path(cpu.__file__).with_name("native") / "portable.c", tmp_path / "portable.o"
    subprocess.run([*compiler, "-O1", "-c", source, "-o", built], check=True)
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", built], text=True)
    assert ("sdot" in listing) == has_sdot
