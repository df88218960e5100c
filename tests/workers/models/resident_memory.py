"""Measures the memory that a process holds for a model, after loading it and after a step.

For a table of all forms, on Linux: `python -m tests.workers.models.resident_memory`.
"""

import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.quantized_checkpoints import FORMATS, declare, random_module
from tests.support.runner_driver import make_batch, options
from tests.workers.model.load_peak import status_bytes, write_checkpoint
from workers.models.loader import read_supported_spec, size_worker
from workers.runner.model_runner import ModelRunner

LAYERS, HIDDEN = 16, 1024
# A stored format or None, and a value of `--quantization`.
FORMS = [(None, code) for code in ("fp8", "int8", "int4")]
FORMS += [(name, None) for name in ("fp8-block", "w8a8", "w4a16", "gptq", "awq", "mxfp4")]


def rewrite_as(folder, name):
    """Layers of one shape get the same codes, which is quicker to write."""
    module_of = cache(lambda shape: random_module(FORMATS[name], shape, torch.Generator().manual_seed(0))[0])
    for path in folder.glob("*.safetensors"):
        tensors = {}
        for key, tensor in load_file(path).items():
            module = key.removesuffix(".weight")
            parts = module_of(tensor.shape) if module.endswith("_proj") else {"weight": tensor}
            tensors |= {f"{module}.{part}": each.contiguous().clone() for part, each in parts.items()}
        save_file(tensors, path)
    declare(folder, FORMATS[name].config)


def measure(stored_as, quantization):
    """In bytes: the 16-bit checkpoint, Baton's account of the weights, and what a fresh process gained."""
    with tempfile.TemporaryDirectory() as folder:
        wide = write_checkpoint(Path(folder), LAYERS, HIDDEN)
        if stored_as:
            rewrite_as(Path(folder), stored_as)
        code = f"from {__spec__.name} import load; load({folder!r}, {quantization!r})"
        output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[3])
    return {"16-bit": wide} | json.loads(output)


def load(folder, quantization):
    [size] = size_worker(read_supported_spec(Path(folder), quantization), 1, "bfloat16")
    before = status_bytes("VmRSS")
    runner = ModelRunner(options(Path(folder), dtype="bfloat16", quantization=quantization))
    runner.logits(make_batch([(0, 0, [1, 2, 3, 4])]))
    gained = {"resident": status_bytes("VmRSS") - before, "peak": status_bytes("VmHWM") - before}
    print(json.dumps({"weights": size.weight_bytes} | gained))


if __name__ == "__main__":
    for form in [(None, None), *FORMS]:
        print(*form, *(f"{name} {size >> 20} MiB" for name, size in measure(*form).items()), sep=", ")
