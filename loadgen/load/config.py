"""The settings of `baton load`. Each field is a flag of the same name, and a key of the config file.

The constructors check only how values combine. `parsing` checks the type and range of what a user gives.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

from loadgen.errors import LoadError
from loadgen.load.declaration import OUTPUT, SERVER, TARGETS, WHAT, WHEN, flag, setting
from loadgen.records import POOLING_TASKS, TASKS
from loadgen.workload.arrivals import PATTERNS
from loadgen.workload.lengths import CHAT_OUTPUT_TOKENS, CHAT_PROMPT_TOKENS, distribution

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_CONCURRENCY = 16
MAX_REQUESTS = 2_000_000
GENERATED_ONLY = ("prompt_tokens", "prefix_tokens", "prefixes", "turns")
# Beside each of these settings, the listed ones would have no effect.
EXCLUDES = {
    "trace": ("prompts", "output_tokens", *GENERATED_ONLY),
    "prompts": ("length_scale", *GENERATED_ONLY),
    "sweep": ("time_scale",),
    "duration": ("requests",),
}
# Each of these settings has no effect without one of the listed ones.
NEEDS = {
    "arrivals": ("rate", "sweep"),
    "time_scale": ("rate", "trace"),
    "duration": ("rate", "trace", "sweep"),
    "prefixes": ("prefix_tokens",),
    "think_time": ("turns", "prompts"),
    "sweep_steps": ("sweep",),
}


def _length(text: str) -> str:
    distribution(text)
    return text


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise LoadError(f"choose from {', '.join(choices)}, not {text!r}")
        return text.lower()

    return parse


@dataclass(frozen=True)
class ServerConfig:
    """The server under test."""

    url: str = setting(
        DEFAULT_URL, SERVER, "http://HOST:PORT of an OpenAI-compatible server, or Baton's grpc://HOST:PORT."
    )
    model: str | None = setting(None, SERVER, "Default: the first that the server lists.")
    tokenizer: str | None = setting(
        None, SERVER, "A Hugging Face id, a folder, a tokenizer.json, or none. Default: the model's name."
    )
    max_model_len: int | None = setting(
        None, SERVER, "The context limit in tokens. Default: what the server says."
    )
    timeout: float = setting(600, SERVER, "Seconds after which a request has failed.")


@dataclass(frozen=True)
class WorkloadConfig:
    """What to send, when to send it, and the latency targets. Nothing here depends on a server."""

    trace: Path | None = setting(None, WHAT, "Replay an Azure, BurstGPT or Mooncake trace.")  # noqa: RUF009
    prompts: Path | None = setting(None, WHAT, "Prompts, ShareGPT or Spec-Bench, in JSON.")  # noqa: RUF009
    requests: int | None = setting(None, WHAT, "How many. Default: 48, or the whole file.")
    prompt_tokens: str = setting(
        CHAT_PROMPT_TOKENS, WHAT, "N, uniform:LOW,HIGH or lognormal:MEDIAN,SIGMA,CAP.", parse=_length
    )
    output_tokens: str = setting(CHAT_OUTPUT_TOKENS, WHAT, "Likewise, for answers.", parse=_length)
    length_scale: float = setting(1, WHAT, "Multiplies lengths.")
    prefix_tokens: int = setting(
        0, WHAT, "Put a shared prefix of this length before prompts.", sign="0 or more"
    )
    prefixes: int = setting(1, WHAT, "How many different shared prefixes.")
    turns: int = setting(1, WHAT, "Requests in each chat, which carries its history.")
    think_time: float = setting(0, WHAT, "Seconds between an answer and the next turn.", sign="0 or more")
    chat: bool = setting(False, WHAT, "Send prompts as chat messages.")
    ignore_eos: bool = setting(True, WHAT, "Make answers run to their full length.")
    seed: int = setting(0, WHAT, "Decides lengths, words and arrivals.", sign="any")

    concurrency: int | None = setting(
        None, WHEN, f"Streams of the closed loop (default {DEFAULT_CONCURRENCY}), or a cap on an open one."
    )
    rate: float | None = setting(None, WHEN, "Open loop of this many requests a second.")
    arrivals: str = setting("poisson", WHEN, "poisson, bursty, constant or ramp.", parse=_one_of(*PATTERNS))
    duration: float | None = setting(None, WHEN, "Seconds of arrivals, instead of --requests.")
    time_scale: float = setting(1, WHEN, "Multiplies the intervals between arrivals.", sign="0 or more")
    warmup: int = setting(0, WHEN, "Unmeasured requests to send first.", sign="0 or more")

    sweep: bool = setting(False, TARGETS, "Find the highest rate at which 90% meet the targets.")
    sweep_steps: int = setting(10, TARGETS, "The most rates to try.")
    slo_ttft_ms: float = setting(2000, TARGETS, "Time to first token (TTFT); 0 for none.", sign="0 or more")
    slo_tpot_ms: float = setting(200, TARGETS, "Time per output token (TPOT); 0 for none.", sign="0 or more")
    slo_e2e_ms: float = setting(0, TARGETS, "End-to-end latency; 0 for none.", sign="0 or more")

    def __post_init__(self) -> None:
        given = {each.name for each in fields(self) if getattr(self, each.name) != each.default}
        for name, others in EXCLUDES.items():
            if name in given and (clashes := given.intersection(others)):
                raise LoadError(f"{flag(name)} cannot be combined with {flag(min(clashes))}")
        for name, others in NEEDS.items():
            if name in given and given.isdisjoint(others):
                raise LoadError(f"{flag(name)} needs {' or '.join(map(flag, others))}")
        if self.sweep and not (self.slo_ttft_ms or self.slo_tpot_ms or self.slo_e2e_ms):
            raise LoadError("--sweep needs a latency target, such as --slo-ttft-ms")

    @property
    def streams(self) -> int | None:
        """The closed loop's width, or None for an open loop."""
        timed = (self.rate or self.trace or self.sweep) and (self.time_scale or not self.concurrency)
        return None if timed else self.concurrency or DEFAULT_CONCURRENCY


@dataclass(frozen=True)
class LoadConfig(WorkloadConfig, ServerConfig):
    task: str = setting(
        "auto",
        WHAT,
        "generate, embed or rerank. auto asks Baton, and else generates.",
        parse=_one_of("auto", *TASKS),
    )
    label: str | None = setting(None, OUTPUT, "The run's name in reports. Default: its folder's.")

    def __post_init__(self) -> None:
        super().__post_init__()
        answers = {
            "chat": self.chat,
            "turns": self.turns > 1,
            "output_tokens": self.output_tokens != CHAT_OUTPUT_TOKENS,
        }
        if self.task in POOLING_TASKS and any(answers.values()):
            name = next(name for name, given in answers.items() if given)
            raise LoadError(
                f"{flag(name)} is for generating text, and the task is to {self.task}: leave it out"
            )
