"""Baton against transformers' static `generate` on the chat workload, taking turns on the same cores."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from cluster.model.hub import fetch_model
from loadgen.bench.measure import measure, warm_up
from loadgen.bench.outcome import Outcome
from loadgen.bench.servers import ServersUnderTest, speculation_note
from loadgen.load.summary import Summary, summarise
from loadgen.workload.plan import Workload, chat_workload
from loadgen.workload.tokens import load_tokenizer
from workers.kernels.select import resolve_dtype
from workers.process.ranks import usable_cores


@dataclass(frozen=True)
class Pair:
    baton: Summary
    transformers_tokens_per_s: float

    @property
    def ratio(self) -> float:
        return self.baton["output_tokens_per_s"] / self.transformers_tokens_per_s


def compare(
    model: str,
    dtype: str,
    flags: Sequence[str],
    pairs: int,
    requests: int,
    streams: int,
    say: Callable[[str], None],
) -> Outcome:
    """Each pair has prompts of its own, and Baton is paused while transformers runs."""
    folder = fetch_model(model, weights=True)
    counter, baseline = load_tokenizer(str(folder)), _StaticGenerate(folder, dtype)
    results = []
    with ServersUnderTest(say) as servers:
        servers.start_baton("Baton", [str(folder), "--device", "cpu", "--dtype", dtype, *flags])
        for seed in range(pairs):
            workload = chat_workload(counter, seed, requests)
            with servers.turn("Baton") as url:
                if not seed:
                    warm_up(url, counter)
                run = measure(url, workload, streams)
            results.append(pair := Pair(summarise(run), baseline.tokens_per_s(workload, streams)))
            itl = pair.baton["itl_ms"]
            say(
                f"pair {seed + 1}: Baton {pair.baton['output_tokens_per_s']:.1f} tokens/s "
                f"(ITL p50 {itl['p50'] or 0:.0f} ms, p99 {itl['p99'] or 0:.0f} ms), "
                f"transformers {pair.transformers_tokens_per_s:.1f}: {pair.ratio:.2f} times"
            )
    ratios = [pair.ratio for pair in results]
    say(f"Median: {median(ratios):.2f} times transformers, from {min(ratios):.2f} to {max(ratios):.2f}")
    say(speculation_note(flags))
    figures = {
        "model": model,
        "dtype": str(baseline.dtype).removeprefix("torch."),
        "serve_flags": list(flags),
        "streams": streams,
        "median_ratio": median(ratios),
        "pairs": [asdict(pair) | {"ratio": pair.ratio} for pair in results],
    }
    return Outcome(figures)


class _StaticGenerate:
    """Runs static batches in order of arrival, on all cores. Tokens past a request's length do not count."""

    def __init__(self, folder: Path, dtype: str) -> None:
        torch.set_num_threads(usable_cores())  # Baton too ignores OMP_NUM_THREADS.
        self.dtype = resolve_dtype(dtype, torch.device("cpu"), quantized=False)
        self._tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype)
        self._model.generation_config = GenerationConfig()  # greedy, with no token that ends an answer
        self._generate(["Warm up."], 4)

    def tokens_per_s(self, workload: Workload, batch_size: int) -> float:
        prompts, lengths = workload.prompts(), [turn.output_tokens for turn in workload.turns]
        began = perf_counter()
        for at in range(0, len(prompts), batch_size):
            self._generate(prompts[at : at + batch_size], max(lengths[at : at + batch_size]))
        return sum(lengths) / (perf_counter() - began)

    def _generate(self, prompts: list[str], tokens: int) -> None:
        inputs = self._tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)
        self._model.generate(**inputs, max_new_tokens=tokens)
