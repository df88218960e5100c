"""`baton bench quality` against transformers, on a tiny model."""

import json
import random
import string

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from loadgen.bench.paired.quality import compare
from loadgen.errors import LoadError
from tests.support.checkpoints import reference_logits, tiny_checkpoint

WINDOW = 32
TEXT = "".join(random.Random(0).choices(string.ascii_letters + " ", k=2 * WINDOW + 5))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"))


def measure(model, text, modes=(), checkpoints=()):
    kept = []
    compare(str(model), text, modes, checkpoints, WINDOW, 20, lambda line: None, kept.append)
    return json.loads(json.dumps(kept[-1].figures))


def test_the_figures_are_those_that_transformers_gives(model, tmp_path):
    other = tiny_checkpoint(tmp_path / "other", seed=1)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig")
    figures = measure(model, tmp_path / "text", ["int8", "int4"], [str(other)])

    ids = AutoTokenizer.from_pretrained(model).encode(TEXT, add_special_tokens=False)
    windows, half = [ids[:WINDOW], ids[WINDOW : 2 * WINDOW]], WINDOW // 2
    ours, theirs = (
        torch.cat([reference_logits(folder, window)[half:-1] for window in windows]).log_softmax(1)
        for folder in (model, other)
    )
    targets = torch.tensor(windows)[:, half + 1 :].flatten()
    modes = figures["modes"]
    assert figures["tokens"] == len(targets)
    assert modes["float32"]["perplexity"] == pytest.approx(float(F.nll_loss(ours, targets).exp()), rel=1e-4)
    divergence = F.kl_div(theirs, ours, reduction="batchmean", log_target=True)
    assert modes[str(other)]["kl_divergence"] == pytest.approx(float(divergence), rel=0.02)
    divergences = [modes[name]["kl_divergence"] for name in ("float32", "int8", "int4")]
    assert 0 == divergences[0] < divergences[1] < divergences[2]


@pytest.mark.parametrize(
    ("content", "message"), [(b"short", "only 5 tokens"), (TEXT.encode("utf-16"), "as UTF-8 text")]
)
def test_a_text_that_cannot_be_used_is_named(model, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(LoadError, match=message):
        measure(model, tmp_path / "text")
