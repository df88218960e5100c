"""Runs the real quantisation tools, each in an environment of its own."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import torch

from cluster.config.settings import DEFAULT_MODEL
from cluster.model.hub import fetch_model

# The scripts call functions that are private to these versions.
REQUIREMENTS = {
    "llmcompressor": ["llmcompressor==0.15.0", "compressed-tensors==0.20.1"],
    "auto-round": ["auto-round==0.16.1", "compressed-tensors==0.20.1"],
}


def write_with(tool, name, root):
    """The default model as `tool` writes it, and as the tool dequantises that. Reuses what is in `root`."""
    case = root / f"{tool}-{name.replace('/', '-')}"
    checkpoint, dequantized = case / "checkpoint", case / "dequantized"
    source, weights = fetch_model(DEFAULT_MODEL, weights=True), dequantized / "model.safetensors"
    if not weights.exists():
        shutil.rmtree(case, ignore_errors=True)
        dequantized.mkdir(parents=True)
        script = Path(__file__).with_name(f"with_{tool.replace('-', '_')}.py")
        command = [_python_with(tool, root), script, source, name, checkpoint, weights]
        subprocess.run(command, cwd=case, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    shutil.copyfile(source / "config.json", dequantized / "config.json")
    return checkpoint, dequantized


def _python_with(tool, root):
    """The environment borrows the packages of this one, so that torch is not installed again."""
    folder = root / tool
    python, ready = folder / "bin/python", folder / "ready"
    if not ready.exists():
        venv.create(folder, symlinks=True, clear=True)
        packages = folder / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        same_torch = f"torch=={torch.__version__}"
        subprocess.run([python, "-m", "pip", "install", "-q", same_torch, *REQUIREMENTS[tool]], check=True)
        ready.touch()
    return python
