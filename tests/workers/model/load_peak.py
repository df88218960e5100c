"""Measures how far loading one rank of a random, sharded checkpoint raises a process's resident memory.

For a large checkpoint, on Linux: `python -m tests.workers.model.load_peak FOLDER LAYERS HIDDEN`.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.runner_driver import options
from workers.process.lone_rank import LoneRank
from workers.runner.model_runner import ModelRunner


def write_checkpoint(folder, layers, hidden):
    """One file for every four layers. Returns the size in bytes."""
    vocab, kv, mlp = 8 * hidden, hidden // 4, 7 * hidden // 2
    ends = {"model.embed_tokens": (vocab, hidden), "lm_head": (vocab, hidden), "model.norm": (hidden,)}
    layer = {f"self_attn.{x}_proj": (kv if x in "kv" else hidden, hidden) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden), "mlp.down_proj": (hidden, mlp)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    groups = [range(layers)[first : first + 4] for first in range(0, layers, 4)]
    files = [{f"model.layers.{i}.{name}": layer[name] for i in group for name in layer} for group in groups]
    noise, weight_map = (torch.randn(vocab * hidden) / hidden**0.5).bfloat16(), {}
    for number, shapes in enumerate([ends, *files]):
        tensors = {
            f"{name}.weight": noise[: torch.Size(s).numel()].view(s).clone() for name, s in shapes.items()
        }
        save_file(tensors, folder / f"model-{number}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    config = {"model_type": "llama", "vocab_size": vocab, "hidden_size": hidden, "intermediate_size": mlp}
    config |= {"num_hidden_layers": layers, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps(config))
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def measure(folder, rank):
    """Resident bytes before loading and at the peak, in a fresh process."""
    code = f"from tests.workers.model.load_peak import load; load({str(folder)!r}, {rank})"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[3])
    return tuple(map(int, output.split()))


def load(folder, rank):
    before = status_bytes("VmRSS")
    ModelRunner(options(Path(folder), dtype="bfloat16"), LoneRank(rank, 2))
    print(before, status_bytes("VmHWM"))


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    size = write_checkpoint(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    for rank in range(2):
        before, peak = measure(sys.argv[1], rank)
        print(f"rank {rank}: {before >> 20} MiB before, {peak >> 20} MiB at the peak, of {size >> 20} MiB")
