"""Reads the other ways in which people and vLLM's scripts write a setting's value."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Literal, get_args, get_origin

from cluster.config.declaration import POOL_SIZE, Declaration

# As in vLLM, a small letter counts in thousands and a capital in powers of two.
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_SYNONYMS: dict[str, dict[str, object]] = {
    "dtype": {
        **dict.fromkeys(("half", "fp16"), "float16"),
        **dict.fromkeys(("float", "fp32"), "float32"),
        "bf16": "bfloat16",
    },
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "task": {"embedding": "embed", "score": "rerank"},
    "device": {"gpu": "cuda"},
    "quantization": {"none": None},
    # YAML reads a bare `off` as false.
    "speculate": {**dict.fromkeys(("off", "false", "none"), "off"), "ngram": "ngram"},
    "max_model_len": {"auto": None, "-1": None},
}


def usual_spelling(name: str, declared: Declaration, value: object) -> object:
    """A value that this cannot read is returned as it is, for the setting's own check to refuse."""
    kinds = (declared.type, *get_args(declared.type))
    if get_origin(declared.type) is tuple:
        return _as_tuple(value)
    if (word := str(value).lower()) in _SYNONYMS.get(name, ()):
        return _SYNONYMS[name][word]
    if not isinstance(value, str) or declared.range is POOL_SIZE:
        return value
    if any(get_origin(kind) is Literal for kind in kinds):
        return word
    # Templates and environment variables leave numbers and switches in quotes.
    if bool in kinds:
        return {"true": True, "false": False}.get(word, value)
    if int in kinds:
        return _as_count(value, declared.range.suffixes)
    if float in kinds:
        with suppress(ValueError):
            return float(value)
    return value


def _as_count(text: str, suffixes: bool) -> int | str:
    match = re.fullmatch(r"((?:0|[1-9][0-9]{0,17})(?:\.[0-9]{1,6})?)([kKmM]?)", text)
    if not match or (match[2] and not suffixes) or ("." in text and not match[2]):
        return text
    count = Decimal(match[1]) * _SUFFIXES[match[2]]
    return int(count) if count == int(count) else text


def _as_tuple(value: object) -> object:
    """Takes a list, a list as JSON text, or items with commas between them."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError):
            value = json.loads(value)
    elif isinstance(value, str):
        value = [item.strip() for item in value.split(",")]
    return tuple(value) if isinstance(value, list) else value
