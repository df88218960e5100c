import os

import pytest

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.checkpoint import weights_fingerprint
from cluster.model.pinning import fetch_generation, pin


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    return tmp_path


def test_only_the_files_that_are_loaded_are_fingerprinted(folder):
    before = weights_fingerprint(folder)
    (folder / "consolidated.safetensors").write_bytes(b"a second copy")
    assert weights_fingerprint(folder) == before
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "part.safetensors"}}')
    assert weights_fingerprint(folder) == before
    (folder / "part.safetensors").unlink()
    with pytest.raises(SetupError, match=r"part\.safetensors is missing"):
        weights_fingerprint(folder)


def test_a_generation_changes_with_the_models_files_and_settings_and_with_nothing_else(folder):
    ids = [pin(Settings(model=str(folder))).id]
    assert pin(Settings(model=str(folder), max_queue=3, decode=2)).id == ids[0]
    ids.append(pin(Settings(model=str(folder), dtype="float16")).id)
    (folder / "tokenizer.json").write_text("{}")
    ids.append(pin(Settings(model=str(folder))).id)
    os.utime(folder / "model.safetensors", (1, 1))
    ids.append(pin(Settings(model=str(folder))).id)
    assert len(set(ids)) == 4


def test_a_worker_refuses_weights_that_were_replaced_but_a_router_still_starts(folder):
    generation = pin(Settings(model=str(folder), dtype="float16"))
    (folder / "model.safetensors").write_bytes(b"others")
    with pytest.raises(SetupError, match="baton rollout"):
        fetch_generation(Settings(), generation, weights=True)
    settings = fetch_generation(Settings(max_queue=3), generation, weights=False)
    assert (settings.model, settings.dtype, settings.max_queue) == (str(folder), "float16", 3)


def test_a_folder_has_no_revisions(folder):
    with pytest.raises(SetupError, match="is a folder"):
        pin(Settings(model=str(folder), revision="v2"))
