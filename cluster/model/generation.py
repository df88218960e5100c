"""What a model's files say about generation: the default sampling settings and the end-of-sequence ids."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from cluster.errors import SetupError
from cluster.model.json_files import read_json_object

_SAMPLING_RANGES: Mapping[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("a number of at least 0", lambda value: 0 <= value < math.inf),
    "top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "top_k": ("an integer of at least -1", lambda value: isinstance(value, int) and value >= -1),
    "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("a number above 0", lambda value: 0 < value < math.inf),
}


@dataclass(frozen=True, slots=True)
class SamplingDefaults:
    """The values of fields that a request leaves out. Those that the model does not set are OpenAI's."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


def read_sampling_defaults(folder: Path) -> SamplingDefaults:
    """Reads generation_config.json. Only an explicit `"do_sample": false` makes the default greedy."""
    config = _read_generation_config(folder)
    given = {key: config[key] for key in _SAMPLING_RANGES if config.get(key) is not None}
    defaults: dict = {}
    for key, value in given.items():
        wording, holds = _SAMPLING_RANGES[key]
        if isinstance(value, bool) or not isinstance(value, int | float) or not holds(value):
            raise SetupError(f"{key} in generation_config.json must be {wording}, not {value!r}")
        defaults[key] = max(int(value), 0) if key == "top_k" else float(value)
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return SamplingDefaults(**defaults)


def read_eos_ids(folder: Path, configured: object) -> frozenset[int]:
    """Joins the `eos_token_id` of the model's config to that of generation_config.json."""
    return _token_ids(configured) | _token_ids(_read_generation_config(folder).get("eos_token_id"))


def _token_ids(value: object) -> frozenset[int]:
    ids: list = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise SetupError(f"the model's eos_token_id must be an integer or a list of them, not {value!r}")
    return frozenset(ids)


def _read_generation_config(folder: Path) -> Mapping[str, object]:
    path = folder / "generation_config.json"
    return read_json_object(path) if path.exists() else {}
