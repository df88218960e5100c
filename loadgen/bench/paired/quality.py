"""How far each number format moves a model's predictions from float32's, on a text.

The method is llama.cpp's, so that the figures can be compared: the text is cut into windows, and only the
second half of each is scored.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from cluster.model.hub import fetch_model
from loadgen.bench.engine.steps import make_batch, runner_options
from loadgen.bench.outcome import Keep, Outcome
from loadgen.errors import LoadError
from loadgen.report.page import Page, Section, Table
from workers.runner.model_runner import ModelRunner

REFERENCE = "float32"
# Each mode's dtype, quantisation and KV type.
MODES = {
    "bfloat16": ("bfloat16", None, "auto"),
    "fp8": ("bfloat16", "fp8", "auto"),
    "int8": ("bfloat16", "int8", "auto"),
    "int4": ("bfloat16", "int4", "auto"),
    "fp8-kv": ("bfloat16", None, "fp8"),
}
MAX_CHARACTERS_A_TOKEN = 16  # No more of a large file is read than the windows can need.


@dataclass
class Totals:
    """Sums over the scored tokens."""

    tokens: int = 0
    divergence: float = 0
    surprise: float = 0
    agreements: int = 0

    def add(self, logprobs: Tensor, reference: Tensor, targets: Tensor) -> None:
        self.tokens += len(targets)
        self.divergence += float((reference.exp() * (reference - logprobs)).sum())
        self.surprise -= float(logprobs.gather(1, targets[:, None]).sum())
        self.agreements += int((logprobs.argmax(1) == reference.argmax(1)).sum())

    def means(self) -> dict[str, float]:
        return {
            "kl_divergence": self.divergence / self.tokens,
            "perplexity": math.exp(self.surprise / self.tokens),
            "same_top_token": self.agreements / self.tokens,
        }


def compare(
    model: str,
    text: Path,
    modes: Sequence[str],
    checkpoints: Sequence[str],
    window: int,
    windows: int,
    say: Callable[[str], None],
    keep: Keep,
) -> None:
    folder = fetch_model(model, weights=True)
    ids = _read_tokens(text, folder, window, windows)
    runners = {REFERENCE: _runner(folder, window, REFERENCE)}
    runners |= {mode: _runner(folder, window, *MODES[mode]) for mode in modes}
    runners |= {name: _runner(fetch_model(name, weights=True), window, "bfloat16") for name in checkpoints}
    totals = {name: Totals() for name in runners}
    rows = np.arange(window // 2, window - 1, dtype=np.int32)
    for number, tokens in enumerate(ids, 1):
        batch = replace(make_batch([(0, tokens.tolist())], window), sample_rows=rows)
        for name, runner in runners.items():
            logprobs = runner.logits(batch).float().log_softmax(1)
            if name == REFERENCE:
                reference = logprobs
            totals[name].add(logprobs, reference, tokens[window // 2 + 1 :])
        say(f"window {number} of {len(ids)}")
        keep(_outcome(model, window, runners[REFERENCE].kernels.name, totals))


def _read_tokens(text: Path, folder: Path, window: int, windows: int) -> Tensor:
    """`[windows, window]`, or as many whole windows as the text fills."""
    try:
        with text.open(encoding="utf-8-sig") as file:
            content = file.read(window * windows * MAX_CHARACTERS_A_TOKEN)
    except (OSError, UnicodeDecodeError) as error:
        raise LoadError(f"cannot read {text} as UTF-8 text: {error}") from None
    ids = AutoTokenizer.from_pretrained(folder).encode(content, add_special_tokens=False, verbose=False)
    if len(ids) < window:
        raise LoadError(
            f"{text} has only {len(ids)} tokens: give a longer text, or a --window below {window}"
        )
    return torch.tensor(ids[: min(windows, len(ids) // window) * window]).view(-1, window)


def _runner(
    folder: Path, window: int, dtype: str, quantization: str | None = None, kv_cache_dtype: str = "auto"
) -> ModelRunner:
    options = runner_options(
        torch.device("cpu"),
        dtype,
        sequences=1,
        length=window,
        step_tokens=window,
        folder=folder,
        graphs=False,
    )
    return ModelRunner(replace(options, quantization=quantization, kv_cache_dtype=kv_cache_dtype))


def _outcome(model: str, window: int, kernels: str, totals: dict[str, Totals]) -> Outcome:
    means, tokens = {name: each.means() for name, each in totals.items()}, totals[REFERENCE].tokens
    rows = [
        [name, f"{each['kl_divergence']:.5f}", f"{each['perplexity']:.3f}", f"{each['same_top_token']:.1%}"]
        for name, each in means.items()
    ]
    table = Table(["Mode", "KL divergence", "Perplexity", "Same top token"], rows)
    subtitle = f"{model} on the {kernels} kernels. Means over {tokens:,} tokens, in windows of {window}."
    sections = [Section("Against float32", table=table)]
    return Outcome(
        {"model": model, "kernels": kernels, "window": window, "tokens": tokens, "modes": means},
        Page("What each number format costs", subtitle, verdicts=[], tiles=[], notes=[], sections=sections),
    )
