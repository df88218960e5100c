"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("workers/kernels/cpu/native")
# Python's own flags include -fwrapv, which makes gcc compute every address of an unrolled loop apart.
FLAGS = ["-O3", "-g0", "-fno-wrapv", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]

setup(
    ext_modules=[
        Extension(
            "workers.kernels.cpu._native",
            sources=sorted(path.as_posix() for path in NATIVE.glob("*.c")),
            depends=sorted(path.as_posix() for path in NATIVE.glob("*.h")),
            libraries=["m"],
            extra_compile_args=FLAGS,
            py_limited_api=True,
            optional=True,  # Without a compiler, the PyTorch kernels serve instead.
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
