"""The settings of `baton load` and `baton soak`, and the YAML file of the first."""

import difflib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import get_args, get_type_hints

from loadgen.errors import LoadError
from loadgen.workload.arrivals import PATTERNS
from loadgen.workload.lengths import CHAT_OUTPUT_TOKENS, CHAT_PROMPT_TOKENS, distribution

CONFIG_VERSION = "1"
DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_CONCURRENCY = 16
MAX_REQUESTS = 2_000_000
MAY_BE_ZERO = {
    "time_scale",
    "prefix_tokens",
    "think_time",
    "warmup",
    "slo_ttft_ms",
    "slo_tpot_ms",
    "slo_e2e_ms",
}
GENERATED_ONLY = ("prompt_tokens", "prefix_tokens", "prefixes", "turns")
# A setting, and those that would have no effect beside it.
EXCLUDES = {
    "trace": ("prompts", "output_tokens", *GENERATED_ONLY),
    "prompts": ("length_scale", *GENERATED_ONLY),
    "sweep": ("time_scale",),
    "duration": ("requests",),
}


@dataclass(frozen=True)
class LoadConfig:
    """Each field is a flag of the same name, and a key of the file."""

    url: str = DEFAULT_URL
    model: str | None = None
    tokenizer: str | None = None
    max_model_len: int | None = None
    timeout: float = 600
    trace: Path | None = None
    prompts: Path | None = None
    requests: int | None = None
    prompt_tokens: str = CHAT_PROMPT_TOKENS
    output_tokens: str = CHAT_OUTPUT_TOKENS
    length_scale: float = 1
    prefix_tokens: int = 0
    prefixes: int = 1
    turns: int = 1
    think_time: float = 0
    chat: bool = False
    ignore_eos: bool = True
    seed: int = 0
    concurrency: int | None = None
    rate: float | None = None
    arrivals: str = "poisson"
    duration: float | None = None
    time_scale: float = 1
    warmup: int = 0
    sweep: bool = False
    sweep_steps: int = 10
    slo_ttft_ms: float = 2000
    slo_tpot_ms: float = 200
    slo_e2e_ms: float = 0
    label: str | None = None

    def __post_init__(self) -> None:
        for each in fields(self):
            _check(each.name, getattr(self, each.name))
        given = {each.name for each in fields(self) if getattr(self, each.name) != each.default}
        for name, others in EXCLUDES.items():
            if name in given and (clashes := given.intersection(others)):
                raise LoadError(f"{flag(name)} cannot be combined with {flag(min(clashes))}")
        needs = {
            "arrivals": ("rate", "sweep"),
            "time_scale": ("rate", "trace"),
            "duration": ("rate", "trace", "sweep"),
            "prefixes": ("prefix_tokens",),
            "think_time": ("turns",),
            "sweep_steps": ("sweep",),
        }
        for name, others in needs.items():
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
class SoakConfig:
    duration: float = 900
    concurrency: int = 8
    prompt_tokens: str = CHAT_PROMPT_TOKENS
    output_tokens: str = CHAT_OUTPUT_TOKENS
    max_model_len: int | None = None
    seed: int = 0
    max_memory_growth_mb: float = 64
    max_file_growth: int = 16
    max_drift: float = 1.5
    settle: float = 60  # seconds within which an idle cluster must hold no page
    keep_going: bool = False

    def __post_init__(self) -> None:
        for each in fields(self):
            check_positive(each.name, getattr(self, each.name))
        distribution(self.prompt_tokens)
        distribution(self.output_tokens)
        if self.max_drift <= 1:
            raise LoadError(f"--max-drift is a ratio and must be above 1, not {self.max_drift:g}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_positive(name: str, value: object, *, or_zero: bool = False) -> None:
    if not isinstance(value, int | float) or isinstance(value, bool):
        return
    if abs(value) >= 2**63:
        raise LoadError(f"{flag(name)} is too large")
    if not (value > 0 or (or_zero and value == 0) or name == "seed"):
        raise LoadError(f"{flag(name)} must be {'0 or more' if or_zero else 'above 0'}, not {value}")


def _check(name: str, value: object) -> None:
    check_positive(name, value, or_zero=name in MAY_BE_ZERO)
    if name in ("prompt_tokens", "output_tokens"):
        distribution(str(value))
    if name == "arrivals" and value not in PATTERNS:
        raise LoadError(f"--arrivals is {value!r}: choose from {', '.join(PATTERNS)}")


def load_config(path: Path | None, flags: dict[str, object]) -> LoadConfig:
    """Flags override the file, whose paths are relative to itself."""
    return LoadConfig(**(_read(path) if path else {}) | flags)  # type: ignore[arg-type]


def _read(path: Path) -> dict[str, object]:
    import yaml

    try:
        # Nodes rather than values: they know their lines, and a label of `no` or `1.10` stays as typed.
        root = yaml.compose(path.read_text(encoding="utf-8-sig"), yaml.SafeLoader)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LoadError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except yaml.YAMLError as error:
        raise LoadError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise LoadError(f"{path} must hold `key: value` lines, among them `version: {CONFIG_VERSION}`")
    settings: dict[str, object] = {}
    for key, node in root.value:
        name = str(key.value).lower().replace("-", "_")
        try:
            if name in settings:
                raise LoadError(f"{name} is set twice")
            if not isinstance(node, yaml.ScalarNode):
                raise LoadError(f"{name} takes a single value")
            settings[name] = _parse(name, None if node.tag.endswith(":null") else node.value, path.parent)
        except LoadError as error:
            raise LoadError(f"{path}: line {key.start_mark.line + 1}: {error}") from None
    if settings.pop("version", None) is None:
        raise LoadError(f"{path} needs the line `version: {CONFIG_VERSION}`")
    return {name: value for name, value in settings.items() if value is not None}


def _parse(name: str, text: str | None, folder: Path) -> object:
    hints = get_type_hints(LoadConfig)
    if name == "version":
        if (text or "").removesuffix(".0") != CONFIG_VERSION:
            raise LoadError(f"version is {text}, and this Baton reads version {CONFIG_VERSION}")
        return text
    if name not in hints:
        close = difflib.get_close_matches(name, hints, 1)
        raise LoadError(f"unknown setting {name!r}" + (f": did you mean {close[0]}?" if close else ""))
    if text is None:
        return None
    kind, text = (get_args(hints[name]) or [hints[name]])[0], text.strip()
    text = text.lower() if name == "arrivals" else text
    truths = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    try:
        value = truths[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise LoadError(f"{name} is {text!r}: it must be {wanted}") from None
    _check(name, value)
    return folder / value.expanduser() if isinstance(value, Path) else value
