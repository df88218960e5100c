"""`--kv-cache-dtype fp8`, against transformers with its keys and values rounded the same way."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cluster.errors import SetupError
from tests.support.checkpoints import reference_logits, tiny_checkpoint
from tests.support.runner_driver import make_batch, on_ranks, poisoned_runner, random_prompts

[PROMPT] = random_prompts(40)
SCALES = [(0.011, 0.023), (0.037, 0.0051)]  # of each layer's keys and values
SPELLINGS = {
    "compressed-tensors": ("k_scale", "v_scale"),
    "modelopt": ("k_proj.k_scale", "v_proj.v_scale"),
    "vllm": ("attn.k_scale", "attn.v_scale"),
    "autofp8": ("k_proj.output_scale", "v_proj.output_scale"),
}


class RoundingCache(transformers.DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, layer, *args, **kwargs):
        keys, values = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((keys, values), self.scales[layer], strict=True)
        )
        return super().update(keys, values, layer, *args, **kwargs)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("plain"), "qwen3")


@pytest.fixture
def with_scales(plain, tmp_path):
    def write(names, scales):
        tensors = load_file(plain / "model.safetensors")
        for layer, pair in enumerate(scales):
            for name, scale in zip(names, pair, strict=True):
                tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale)
        save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text((plain / "config.json").read_text())
        return tmp_path

    return write


def logits_of(folder, group=None, kv_cache_dtype="fp8"):
    """Two chunks and a decode."""
    runner = poisoned_runner(folder, group, kv_cache_dtype=kv_cache_dtype)
    cuts = [(0, 23), (23, 39), (39, 40)]
    return torch.cat([runner.logits(make_batch([(0, a, PROMPT[a:b])], range(b - a))) for a, b in cuts])


def assert_rounded_alike(logits, plain, scales):
    """A value halfway between two codes may round either way, so the bound is a share of FP8's effect."""
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT]), past_key_values=RoundingCache(scales)).logits[0]
    assert (logits - expected).norm() < 0.05 * (reference_logits(plain, PROMPT) - expected).norm()


@pytest.mark.parametrize("kernels", ["", "pytorch"])
@pytest.mark.parametrize("scales", [None, SCALES, [(1e-3, 1e-3)] * 2], ids=["none", "stored", "saturating"])
def test_logits_match(plain, with_scales, scales, kernels, monkeypatch):
    monkeypatch.setenv("BATON_KERNELS", kernels)
    folder = with_scales(SPELLINGS["compressed-tensors"], scales) if scales else plain
    assert_rounded_alike(logits_of(folder), plain, scales or [(1, 1)] * 2)


@pytest.mark.parametrize("tool", list(SPELLINGS)[1:])
def test_each_tools_scales_are_read(plain, with_scales, tool):
    assert_rounded_alike(logits_of(with_scales(SPELLINGS[tool], SCALES)), plain, SCALES)


def test_one_scale_may_serve_keys_and_values(plain, with_scales):
    folder = with_scales(["kv_scale"], [[0.011], [0.037]])
    assert_rounded_alike(logits_of(folder), plain, [(0.011, 0.011), (0.037, 0.037)])


def test_ranks_share_the_largest_of_a_layers_scales_by_head(plain, with_scales):
    folder = with_scales(("k_scale", "v_scale"), [([k, k / 3], [v / 3, v]) for k, v in SCALES])
    assert_rounded_alike(on_ranks(2, lambda group: logits_of(folder, group))[0], plain, SCALES)


def test_a_wider_cache_ignores_the_scales(plain, with_scales):
    logits = logits_of(with_scales(("k_scale", "v_scale"), SCALES), kv_cache_dtype="auto")
    torch.testing.assert_close(logits, reference_logits(plain, PROMPT), atol=2e-4, rtol=1e-4)


def test_a_scale_of_zero_is_refused(with_scales):
    with pytest.raises(SetupError, match=r"layers\.0\.self_attn\.v_scale"):
        logits_of(with_scales(("k_scale", "v_scale"), [(1.0, 0.0)]))


def test_pages_halve_and_workers_can_tell(plain):
    wide, narrow = (
        poisoned_runner(plain, dtype="float16", kv_cache_dtype=kv).cache for kv in ("auto", "fp8")
    )
    assert 2 * narrow.tensors[0].nbytes == wide.tensors[0].nbytes
    assert 2 * narrow.spec.bytes_per_token == wide.spec.bytes_per_token
    assert narrow.spec.describe() != wide.spec.describe()
