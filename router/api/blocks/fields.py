"""Field types for bodies that are made of typed blocks, and the sampling fields that both APIs take."""

from collections.abc import Mapping
from typing import Any

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from router.api.json_model import JsonModel
from router.inputs.validation import quoted

MAX_BLOCKS = 16384  # in all of a request's history, at every depth
_NESTING_KEYS = ("content", "output", "summary", "tools")


def by_type(
    models: Mapping[str, type[JsonModel]], *, default: str | None = None, advice: str = "leave it out"
) -> PlainValidator:
    """Chooses a model by the object's `type`, so that an error names a field and not a union's member."""
    return PlainValidator(lambda value: read_by_type(value, models, default=default, advice=advice))


def read_by_type(
    value: object, models: Mapping[str, type[JsonModel]], *, default: str | None = None, advice: str
) -> JsonModel:
    if not isinstance(value, dict):
        raise ValueError("must be a JSON object")
    if not isinstance(kind := value.get("type") or default, str):
        raise ValueError(f"needs a type: {', '.join(models)}")
    if kind not in models:
        raise ValueError(
            f"has the type {quoted(kind)}, and Baton supports only {', '.join(models)}: {advice}"
        )
    return models[kind].model_validate(value)


def one_of(*choices: str) -> AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {quoted(value)}")
        return value

    return AfterValidator(check)


def refused(advice: str) -> PlainValidator:
    """For a feature that Baton lacks. An empty or false value asks for nothing, and passes."""

    def check(value: object) -> None:
        if value:
            raise ValueError(f"is not supported: {advice}")

    return PlainValidator(check)


def text_as_block(key: str, **fields: str) -> BeforeValidator:
    """A string stands for an array of one block, which has the string under `key`."""

    def wrap(value: object) -> object:
        if not isinstance(value, str | list):
            raise ValueError("must be a string or an array")
        return [{**fields, key: value}] if isinstance(value, str) else value

    return BeforeValidator(wrap)


def _check_block_count(value: object) -> object:
    """Bounds the blocks at every depth together, before any is converted."""
    unread, count = [value] if isinstance(value, list) else [], 0
    while unread:
        if (count := count + len(blocks := unread.pop())) > MAX_BLOCKS:
            raise ValueError(f"has more than {MAX_BLOCKS} items and parts in all")
        nested = (block.get(key) for block in blocks if isinstance(block, dict) for key in _NESTING_KEYS)
        unread += [inner for inner in nested if isinstance(inner, list)]
    return value


FEW_ENOUGH_BLOCKS = BeforeValidator(_check_block_count)


class SamplingFields(JsonModel):
    """Each of these is copied to the `GenerationRequest` field of the same name, which holds its default."""

    model: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None

    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING}


_SAMPLING = frozenset(SamplingFields.model_fields)
