import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from cluster.errors import SetupError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.runner_driver import poisoned_runner
from tests.workers.model import load_peak

NAME = "model.layers.1.mlp.down_proj.weight"


def rewrite(folder, name, tensor):
    path = folder / "model.safetensors"
    tensors = load_file(path) | {name: tensor}
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, path)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, f"no tensor {NAME}"),
        (torch.zeros(64, 97), rf"{NAME} has shape \[64, 97\].*\[64, 96\]"),
        (torch.zeros(64, 96, dtype=torch.int8), f"{NAME} is I8"),
        (torch.zeros(64, 96).fill_diagonal_(torch.nan), f"{NAME} .* not finite"),
        (torch.full((64, 96), -1e6), f"{NAME} .* not finite as torch.float16"),
    ],
    ids=["missing", "shape", "quantized", "nan", "overflow"],
)
def test_a_bad_tensor_is_named(tmp_path, tensor, message):
    rewrite(tiny_checkpoint(tmp_path), NAME, tensor)
    with pytest.raises(SetupError, match=message):
        poisoned_runner(tmp_path, dtype="float16")


@pytest.mark.parametrize("damage", ["missing", "truncated", "junk"])
def test_a_bad_file_is_named(tmp_path, damage):
    path = sorted(tiny_checkpoint(tmp_path, max_shard_size="100KB").glob("*.safetensors"))[1]
    content = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(content[:-100] if damage == "truncated" else b"version https://git-lfs")
    with pytest.raises(SetupError, match=f"{path.name} is missing or corrupt"):
        poisoned_runner(tmp_path)


def test_a_tied_checkpoint_may_repeat_its_embedding_but_not_contradict_it(tmp_path):
    tiny_checkpoint(tmp_path, tie_word_embeddings=True)
    embedding = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"].clone()
    rewrite(tmp_path, "lm_head.weight", embedding)
    assert poisoned_runner(tmp_path).spec.config.tie_word_embeddings
    rewrite(tmp_path, "lm_head.weight", -embedding)
    with pytest.raises(SetupError, match="tie_word_embeddings"):
        poisoned_runner(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_rank_of_two_holds_about_half_the_checkpoint(tmp_path):
    size = load_peak.write_checkpoint(tmp_path, layers=16, hidden=1024)
    before, peak = load_peak.measure(tmp_path, rank=1)
    shutil.rmtree(tmp_path)
    assert 0.45 * size < peak - before < 0.7 * size
