"""Environments for tools that need other versions of Baton's dependencies."""

import site
import subprocess
import sys
import venv

import torch


def python_with(folder, requirements):
    """The environment borrows the packages of this one, so that torch is not installed again."""
    python, ready = folder / "bin/python", folder / "ready"
    if not ready.exists():
        venv.create(folder, symlinks=True, clear=True)
        packages = folder / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        same_torch = f"torch=={torch.__version__}"
        subprocess.run([python, "-m", "pip", "install", "-q", same_torch, *requirements], check=True)
        ready.touch()
    return python
