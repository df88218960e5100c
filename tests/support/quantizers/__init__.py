"""Runs the real quantisation tools, each in an environment of its own."""

import os
import shutil
import subprocess
from pathlib import Path

from cluster.config.settings import DEFAULT_MODEL
from cluster.model.hub import fetch_model
from tests.support.other_python import python_with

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
        command = [python_with(root / tool, REQUIREMENTS[tool]), script, source, name, checkpoint, weights]
        subprocess.run(command, cwd=case, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    shutil.copyfile(source / "config.json", dequantized / "config.json")
    return checkpoint, dequantized
