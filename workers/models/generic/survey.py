"""Watching transformers' own model run, to learn what it is made of and what it computes.

It needs no weights. Each linear layer and each layer of experts is replaced by a stand-in, which notes its
input and answers with random numbers. What is left between the stand-ins is the model's own code, at its real
widths. Since no stand-in's answer depends on its input, rounding errors cannot grow from layer to layer.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from cluster.model.spec import ModelSpec
from workers.models.generic import skeleton
from workers.models.generic.skeleton import Foreign

TOKEN_IDS = torch.tensor([17, 9, 30, 12, 25, 9, 21])
EMBEDDING_ROWS = 64  # A large embedding has only these.
MOST_NUMBERS = 1 << 25  # in a made-up tensor
FAR_POSITION = 1 << 21  # The model is also tried at this position, or at its last if that is sooner.
SURVEYING = "baton_survey"
LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "attention"}
TENSOR_ARGUMENTS = {"position_ids", "cache_position", "s_aux"}


class Mismatch(Exception):
    """Why Baton's layers cannot stand in for the model's."""


class AttentionCall(NamedTuple):
    module: str
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int
    scale: float
    soft_cap: float
    sinks: str | None  # the name of the module's parameter
    shares_kv_of: int | None  # the number of an earlier call with the very same keys and values


@dataclass
class Survey:
    called: set[str] = field(default_factory=set)  # the names of the modules that ran
    body: str = ""  # the outermost module whose result is hidden states
    body_output: type = object
    hidden_size: int = 0
    head: str = ""
    embeddings: set[str] = field(default_factory=set)  # the names of their weights
    attention: list[AttentionCall] = field(default_factory=list)  # in the order of the calls
    rms_norms: dict[str, float] = field(default_factory=dict)  # the epsilon of each plain RMSNorm
    experts_per_token: dict[str, int] = field(default_factory=dict)


class MadeUpWeights:
    """The same random numbers for a tensor each time. Matrices of one shape share theirs."""

    def __init__(self) -> None:
        self._matrices: dict[tuple[int, ...], Tensor] = {}

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) < 2:
            return 1 + 0.3 * random(name, *shape)
        if shape not in self._matrices:
            self._matrices[shape] = random(str(shape), *shape) * shape[-1] ** -0.5
        return self._matrices[shape]

    def embedding(self, rows: int, width: int) -> Tensor:
        return self.tensor("", (rows if rows * width <= MOST_NUMBERS else EMBEDDING_ROWS, width))


@dataclass
class Recording:
    """One pass over `TOKEN_IDS`. Every tensor has a row for each token."""

    positions: Tensor
    # What the stand-ins were given, by module and then by call.
    inputs: dict[str, list[tuple[Tensor, ...]]] = field(default_factory=lambda: defaultdict(list))
    logits: Tensor = field(default_factory=lambda: torch.empty(0))


@dataclass
class Evidence:
    """What a trial needs beside the survey."""

    weights: MadeUpWeights = field(default_factory=MadeUpWeights)
    recordings: list[Recording] = field(default_factory=list)


def random(seed: str, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(seed.encode())))


def answer(name: str, call: int, width: int) -> Tensor:
    """A stand-in's output. For the last token a few numbers are large, so that a clamp shows."""
    out = 1.5 * random(f"{name} {call}", len(TOKEN_IDS), width)
    if name.endswith(("gate_proj", "up_proj", "q_proj", "k_proj", "v_proj")):
        out[-1, ::8] *= 100
    return out


def is_latent(module: nn.Module) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")


def survey_model(spec: ModelSpec) -> tuple[Survey, Evidence]:
    model = skeleton.build(spec.whole_config, torch.float32, torch.device("cpu"))
    decoder, found, evidence = skeleton.decoder_of(model), Survey(), Evidence()
    _check_parts(decoder)
    if unknown := set(getattr(spec.config, "layer_types", None) or ()) - LAYER_TYPES:
        raise Mismatch(f"it has layers of the type {min(unknown)}")
    names = {module: name for name, module in model.named_modules()}
    found.head = names[model.get_output_embeddings()]
    found.embeddings = {
        f"{name}.weight" for module, name in names.items() if isinstance(module, nn.Embedding)
    }
    expansions = {module.kv_b_proj for module in names if is_latent(module)}
    hooks = []
    for module, name in names.items():
        _stand_in(module, name, evidence, found, real=module in expansions)
        hooks.append(module.register_forward_hook(partial(_note_call, found, name, names[decoder])))
    with torch.no_grad():
        near, far = torch.arange(len(TOKEN_IDS)), min(spec.max_positions - 1, FAR_POSITION)
        # In the first pass the model numbers the tokens itself.
        for positions, given in ((near, {}), (late := far - near.flip(0), {"position_ids": late[None]})):
            evidence.recordings.append(recording := Recording(positions))
            recording.logits = model(input_ids=TOKEN_IDS[None], use_cache=False, **given).logits[0]
        for hook in hooks:  # The next pass runs only the decoder, which may lie inside the body.
            hook.remove()
        evidence.recordings.append(Recording(near))
        _watch_attention(model, names, far, found)
        evidence.recordings.pop()  # That pass had no real attention.
        found.rms_norms = {name: eps for module, name in names.items() if (eps := _rms_epsilon(module))}
    return found, evidence


def _check_parts(decoder: nn.Module) -> None:
    def check(module: nn.Module) -> None:
        kind = type(module).__name__
        if "Indexer" in kind:
            raise Mismatch(f"it has a sparse-attention indexer ({kind})")
        if getattr(module, "has_post_expert_norm", False):
            raise Mismatch(f"it has a norm after each expert ({kind})")
        if skeleton.is_experts(module) or kind.endswith("GatedDeltaNet"):
            return
        if "Mamba" in kind or any(isinstance(child, nn.Conv1d) for child in module.children()):
            raise Mismatch(f"it has a Mamba or convolution layer ({kind})")
        own = (
            []
            if isinstance(module, (nn.Embedding, *skeleton.LINEAR_TYPES))
            else module.parameters(recurse=False)
        )
        if kind.endswith("Experts") or any(t.squeeze().dim() > 2 or t.numel() > MOST_NUMBERS for t in own):
            raise Mismatch(f"its {kind} is neither a linear layer nor a standard layer of experts")
        for child in module.children():
            check(child)

    check(decoder)


def _stand_in(module: nn.Module, name: str, evidence: Evidence, found: Survey, *, real: bool) -> None:
    """Gives a module made-up tensors, unless it is a linear layer or experts."""

    def note(width: int, x: Tensor, *routing: Tensor) -> Tensor:
        if x.numel() != len(TOKEN_IDS) * x.shape[-1]:
            raise Mismatch(f"{name} is not applied once to each token")
        calls = evidence.recordings[-1].inputs[name]
        calls.append(tuple(each.reshape(len(TOKEN_IDS), -1).clone() for each in (x, *routing)))
        if routing:
            found.experts_per_token[name] = routing[0].shape[-1]
        return answer(name, len(calls) - 1, width).view(*x.shape[:-1], width)

    if skeleton.is_experts(module):
        module.forward = lambda x, *routing, **named: note(x.shape[-1], x, *routing, *named.values())
        return
    weights = evidence.weights
    is_stand_in = type(module) in skeleton.LINEAR_TYPES and not real
    if is_stand_in:
        module.forward = partial(note, skeleton.widths(module)[1])  # type: ignore[arg-type]
    for own_name, like in list(skeleton.stored_tensors(module)):
        if isinstance(module, nn.Embedding) and own_name == "weight":
            tensor, module.padding_idx = weights.embedding(*like.shape), None
        elif not like.is_floating_point():
            tensor = torch.zeros_like(like, device="cpu")
        elif like.numel() > MOST_NUMBERS or (is_stand_in and len(like) > 1 << 10):  # It takes no memory.
            tensor = torch.zeros(()).expand(like.shape)
        else:
            tensor = weights.tensor(f"{name}.{own_name}", tuple(like.shape))
        skeleton.set_tensor(module, own_name, tensor)


def _note_call(
    found: Survey, name: str, decoder: str, module: nn.Module, args: object, output: object
) -> None:
    """An outer module ends after those inside it, so the last body to be noted is the outermost."""
    found.called.add(name)
    hidden = getattr(output, "last_hidden_state", None)
    if name and f"{decoder}.".startswith(f"{name}.") and hidden is not None:
        found.body, found.body_output, found.hidden_size = name, type(output), hidden.shape[-1]


def _watch_attention(model: Foreign, names: dict[nn.Module, str], far: int, found: Survey) -> None:
    """Runs the decoder again, with functions that note what attention is asked for."""
    keys_of: list[tuple[Tensor, Tensor]] = []

    def attend(
        module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **given: Foreign
    ) -> Tensor:
        tensors = {key for key, value in given.items() if isinstance(value, Tensor)}
        if unknown := tensors - TENSOR_ARGUMENTS:
            raise Mismatch(f"its attention takes {min(unknown)}")
        if mask is not None and (mask.min() != mask.max() or mask.min() < 1):
            raise Mismatch("it makes or changes its attention mask itself")
        if q.shape[2] != k.shape[2] or k.shape[3] % 2 or v.shape[3] > k.shape[3]:
            raise Mismatch(f"its keys are {list(k.shape[1:])} and its values {list(v.shape[1:])}")
        window = int(mask.min()) - 1 if mask is not None else given.get("sliding_window") or 0
        if window and is_latent(module):
            raise Mismatch("its latent attention has a window")
        sinks = (name for name, tensor in module.named_parameters() if tensor is given.get("s_aux"))
        same = (n for n, kv in enumerate(keys_of) if kv[0] is k and kv[1] is v)
        found.attention.append(
            AttentionCall(
                module=names[module],
                heads=q.shape[1],
                kv_heads=k.shape[1],
                key_dim=k.shape[3],
                value_dim=v.shape[3],
                window=window,
                scale=float(given.get("scaling") or k.shape[3] ** -0.5),
                soft_cap=float(given.get("softcap") or 0),
                sinks=next(sinks, None),
                shares_kv_of=next((n for n in same if found.attention[n].window == window), None),
            )
        )
        keys_of.append((k, v))
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])

    skeleton.use_attention(model, SURVEYING)
    for module in names:
        module.__dict__["survey_attention"] = attend
        if hasattr(module, "config"):
            module.config.__dict__["survey_position"] = far
    skeleton.decoder_of(model)(input_ids=TOKEN_IDS[None], use_cache=False)
    if not found.attention:
        raise Mismatch("its layers do not use transformers' attention interface")


def _attention(module: Foreign, *args: Foreign, **given: Foreign) -> tuple[Tensor, None]:
    if "attention_mask" in given:
        args = (*args, given.pop("attention_mask"))
    return module.survey_attention(module, *args, **given), None


def _mask(mask_function: Callable[..., Tensor], config: Foreign, **_: object) -> Tensor:
    """Not a real mask: every number in it is one more than the window that it stands for."""
    far, zero = config.survey_position, torch.zeros((), dtype=torch.long)
    keys, queries = torch.arange(far + 1), torch.tensor([[far - 1], [far]])
    visible = mask_function(zero, zero, queries, keys).expand(2, -1)
    window = 0 if visible[1].all() else int(visible[1].sum())
    if not torch.equal(visible, (keys <= queries) & (keys > queries - (window or far + 1))):
        raise Mismatch("its attention is neither causal nor a sliding window")
    return torch.full((1, 1, len(TOKEN_IDS), len(TOKEN_IDS)), window + 1.0)


def _rms_epsilon(module: Foreign) -> float | None:
    """Families spell their norms in many ways, so this tries whether the module is the plain kind."""
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not type(module).__name__.endswith("RMSNorm") or not isinstance(eps, float):
        return None
    if [(name, tensor.dim()) for name, tensor in module.state_dict().items()] != [("weight", 1)]:
        return None
    x = random("norm", 2, len(module.weight)) * torch.tensor([[1], [eps**0.5]])
    plain = nn.functional.rms_norm(x, x.shape[1:], module.weight, eps)
    return eps if torch.allclose(module.forward(x), plain, atol=1e-5) else None


AttentionInterface.register(SURVEYING, _attention)
AttentionMaskInterface.register(SURVEYING, _mask)
