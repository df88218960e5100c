"""Every causal model in the installed transformers equals it, or is refused. The models page lists which."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from cluster.errors import SetupError
from tests.support.any_model import MODEL_TYPES, any_checkpoint
from tests.support.checkpoints import assert_equals_reference, config_folder
from tests.support.in_process import Worker, disaggregated
from tests.support.runner_driver import random_prompts
from workers.models.generic import skeleton
from workers.models.loader import read_supported_spec, size_worker

PROMPTS = random_prompts(5, 70)  # The second is longer than every window and chunk.
PAGE = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
LISTED = set(re.findall(r"`([\w-]+)`", PAGE.partition("## Every model that passes")[2]))
LISTED_FOR = re.search(r"transformers (\d+\.\d+)", PAGE)[1]


def is_served(folder, model_type):
    """Raises if the model is served wrongly."""
    try:
        any_checkpoint(folder, model_type)
    except Exception:  # No tiny model could be made, so the full one must be refused.
        with pytest.raises(SetupError):
            config_folder(folder, {"model_type": model_type})
            size_worker(read_supported_spec(folder, model_impl="transformers"), 1, "float32")
        return False
    try:
        prefill = Worker(folder, model_impl="transformers")
    except SetupError:
        return False
    decode = Worker(folder, 2, model_impl="transformers", graphs=True)
    for prompt, *found in zip(PROMPTS, *disaggregated(prefill, decode, PROMPTS, 20), strict=True):
        assert_equals_reference(folder, prompt, *found)

    # Baton holds all of the language model, and nothing twice.
    spec = prefill.ranks[0].spec
    whole = skeleton.build(spec.whole_config, torch.float32, torch.device("cpu"))
    needed = [skeleton.decoder_of(whole), whole.get_output_embeddings()]
    least, most = (sum(each.nbytes for each in _tensors(parts)) for parts in (needed, [whole]))
    assert least <= prefill.ranks[0].footprint.weights <= most
    return True


def _tensors(modules):
    return {
        id(each): each for module in modules for each in module.state_dict(keep_vars=True).values()
    }.values()


@pytest.mark.long
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_model_equals_transformers_or_is_refused(tmp_path, model_type):
    served = is_served(tmp_path, model_type)
    if model_type in LISTED or transformers.__version__.startswith(f"{LISTED_FOR}."):
        assert served == (model_type in LISTED), "the list in docs/models.md is out of date"


def test_the_list_names_at_least_sixty_models_that_transformers_has():
    assert len(LISTED & set(MODEL_TYPES)) >= 60
