"""Runs in an environment with `speculators`: TARGET HEAD OPTIONS TOKENS.

Saves a random head as that package does, and beside it the logits of three steps at every position.
"""

# ruff: noqa: E402
import json
import sys
from pathlib import Path

# These come with the package, are not needed, and may be built for another torch.
sys.modules.update(torchvision=None, torchaudio=None)

import torch
import transformers
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig

target, folder, options, tokens = sys.argv[1], Path(sys.argv[2]), *map(json.loads, sys.argv[3:])
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
sizes = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
shape = {name: getattr(model.config, name) for name in sizes}
layers = transformers.AutoConfig.for_model(**shape | options.pop("layers"), attn_implementation="eager")
settings = SpeculatorsConfig(
    algorithm="eagle3",
    proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
    default_proposal_method="greedy",
    verifier=VerifierConfig.from_pretrained(target),
)
head = Eagle3DraftModel(
    Eagle3SpeculatorConfig(transformer_layer_config=layers, speculators_config=settings, **options)
)
for parameter in head.parameters():
    noise = torch.randn(parameter.shape)
    parameter.data = noise / noise.shape[1] ** 0.5 if noise.dim() == 2 else 1 + 0.3 * noise
if head.d2t is not None:
    head.d2t.copy_(torch.arange(len(head.d2t)))
head.save_pretrained(folder)

logits, count = [], model.config.num_hidden_layers
head.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0]))
with torch.no_grad():
    ids = torch.tensor([tokens])
    states = model(ids[:, :-1], output_hidden_states=True).hidden_states
    taps = options.get("eagle_aux_hidden_state_layer_ids") or [2, count // 2, count - 3]
    head.eval()(torch.cat([states[layer] for layer in taps], -1), ids[:, 1:], torch.zeros_like(ids[:, 1:]))
torch.save(torch.stack(logits), folder / "logits.pt")
