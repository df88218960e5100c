"""Tiny EAGLE-3 heads with random weights, and a plain PyTorch account of what they compute."""

import json

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import TINY_CONFIG

LAYERS, DRAFT_VOCAB = 8, 100  # of the target, and of the head
TAPS = [2, 4, 5]


def tiny_head(folder, taps=3, **config):
    """In the layout of EAGLE's authors and SpecForge."""
    generator, width = torch.Generator().manual_seed(1), TINY_CONFIG["hidden_size"]
    inner, keys = (
        TINY_CONFIG["intermediate_size"],
        TINY_CONFIG["num_key_value_heads"] * TINY_CONFIG["head_dim"],
    )
    shapes = {
        "fc": (width, taps * width),
        "lm_head": (DRAFT_VOCAB, width),
        "norm": (width,),
        **{f"midlayer.{x}norm": (width,) for x in ("hidden_", "input_layer", "post_attention_layer")},
        **{
            f"midlayer.self_attn.{x}_proj": (rows, 2 * width)
            for x, rows in zip("qkv", (width, keys, keys), strict=True)
        },
        "midlayer.self_attn.o_proj": (width, width),
        **{f"midlayer.mlp.{x}_proj": (inner, width) for x in ("gate", "up")},
        "midlayer.mlp.down_proj": (width, inner),
    }
    tensors = {f"{name}.weight": torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    tensors = {name: t / t.shape[1] ** 0.5 if t.dim() == 2 else 1 + 0.3 * t for name, t in tensors.items()}
    known = torch.randperm(TINY_CONFIG["vocab_size"], generator=generator)[:DRAFT_VOCAB].sort().values
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors | {"d2t": known - torch.arange(DRAFT_VOCAB)}, folder / "model.safetensors")
    own = {"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    (folder / "config.json").write_text(
        json.dumps(TINY_CONFIG | own | {"draft_vocab_size": DRAFT_VOCAB} | config)
    )
    return folder


@torch.no_grad()
def head_logits(target, head, tokens, later):
    """The head's logits over its own vocabulary after `tokens`, and after each of the proposals `later`."""
    w = {
        name.removeprefix("midlayer.").removesuffix(".weight"): t
        for name, t in load_file(head / "model.safetensors").items()
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    before = torch.cat([states[layer][0] for layer in TAPS], 1) @ w["fc"].T
    embedded = model.get_input_embeddings().weight[[*tokens[1:], *later]]

    def norm(x, name):
        return F.rms_norm(x, x.shape[1:], w[name], 1e-6)

    def layer(before):
        count = len(before)
        x = torch.cat([norm(embedded[:count], "input_layernorm"), norm(before, "hidden_norm")], 1)
        q, k, v = ((x @ w[f"self_attn.{n}_proj"].T).view(count, -1, 16).transpose(0, 1) for n in "qkv")
        angles = torch.outer(torch.arange(count).float(), 10_000 ** (-torch.arange(8) / 8)).repeat(1, 2)
        q, k = (t * angles.cos() + torch.cat([-t[..., 8:], t[..., :8]], -1) * angles.sin() for t in (q, k))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = before + attended.transpose(0, 1).flatten(1) @ w["self_attn.o_proj"].T
        y = norm(x, "post_attention_layernorm")
        return x + (F.silu(y @ w["mlp.gate_proj"].T) * (y @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T

    for _ in range(len(later) + 1):
        before = torch.cat([before, layer(before)[-1:]])
    return norm(before[len(tokens) - 1 :], "norm") @ w["lm_head"].T


def drafts_of(worker):
    """Returns a list that gains the position and the finite logits for each proposal of a worker."""
    runner, seen = worker.ranks[0], []
    draw = runner._draw_proposals

    def spy(logits, draws, shifts):
        moved = [0] * len(draws) if shifts is None else shifts.tolist()
        for row, each, shift in zip(logits, draws, moved, strict=True):
            seen.append((each.position + shift, row[row.isfinite()]))
        return draw(logits, draws, shifts)

    runner._draw_proposals = spy
    return seen
